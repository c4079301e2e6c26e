"""Runs a step or an optimizer's update again, without changing the training run."""
