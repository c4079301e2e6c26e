"""What runs during a healthy step: scanning, and keeping what a replay would need."""
