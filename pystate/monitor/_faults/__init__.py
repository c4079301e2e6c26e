"""Decides which non-finite values are fatal, investigates a fault, and responds to it."""
