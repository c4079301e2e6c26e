"""Runs two models on one batch, and hands the candidate the values of the reference."""
