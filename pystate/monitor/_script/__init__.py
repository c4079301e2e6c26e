"""Finds what `pystate run` should watch in a script."""
