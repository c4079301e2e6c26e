"""The code that runs in a healthy step: it scans values, and keeps what a replay would need."""
