"""What goes wrong without a NaN: spikes, stalls, bad state, and replicas that drift."""
