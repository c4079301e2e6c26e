"""Compares two dumps, or two checkpoints, for `pystate diff`."""
