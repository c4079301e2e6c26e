"""The ordinary step: what is kept of its calls, and what is measured before its update."""
