"""Runs a faulty step or update again, without changing the run."""
