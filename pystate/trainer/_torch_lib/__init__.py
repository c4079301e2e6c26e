"""Small helpers from torch_lib's interface, which do not depend on the training loop."""
