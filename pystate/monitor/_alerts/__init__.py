"""Alerts for problems that involve no NaN: spikes, stalls, bad state and diverging replicas."""
