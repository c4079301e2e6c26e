"""Finds the operation that made a non-finite value, while code runs under its tracer."""
