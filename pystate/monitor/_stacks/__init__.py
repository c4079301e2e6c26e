"""What watch has to know of each way to train. Nothing outside this package names one."""
