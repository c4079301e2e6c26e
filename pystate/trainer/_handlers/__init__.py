"""The stock handlers."""
