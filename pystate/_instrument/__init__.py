"""The means to observe a model, and to run it a second time, without changing it."""
