"""What is known about a fault: its text, its files and its report."""
