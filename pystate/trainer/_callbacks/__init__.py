"""The stock callbacks, and the checkpoints that one of them writes."""
