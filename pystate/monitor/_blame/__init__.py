"""Finds the operation that produced a non-finite value, by running code under `BlameTracer`."""
