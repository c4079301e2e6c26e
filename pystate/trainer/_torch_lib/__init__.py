"""torch_lib's small helpers, which know nothing of training."""
