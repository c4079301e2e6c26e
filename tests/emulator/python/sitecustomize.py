"""Sets the emulator up in every Python process under `cudasim`, without importing torch."""

import os
import sys
from importlib.machinery import PathFinder


class Finder:
    """Takes pystate's extension from the emulator's build, and follows `import torch`."""

    def find_spec(self, name, path, target=None):
        if name == "pystate.kernels._native":
            return PathFinder.find_spec(name, [os.environ["CUDASIM_EXTENSION"]])
        if name != "torch" or (spec := PathFinder.find_spec(name)) is None:
            return None
        load = spec.loader.exec_module

        def load_and_replace_kernels(module):
            load(module)
            from cudasim.kernels import replace_kernels

            replace_kernels()

        spec.loader.exec_module = load_and_replace_kernels
        return spec


sys.meta_path.insert(0, Finder())
