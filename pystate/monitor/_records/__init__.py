"""The plain data that the other parts of the monitor pass to each other."""
