"""Explains an exception from torch that ends a watch or the program. Nothing is run again."""
