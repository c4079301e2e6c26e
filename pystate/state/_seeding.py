"""Seeds the global random generators, and selects deterministic algorithms."""

import operator
import os
import random
import sys

import numpy as np
import torch

from pystate.state._partial import PartialState

_DETERMINISTIC_ENVIRONMENT = {
    "CUBLAS_WORKSPACE_CONFIG": ":16:8",
    "CUDA_LAUNCH_BLOCKING": "1",
    "FLASH_ATTENTION_DETERMINISTIC": "1",
    "ASCEND_LAUNCH_BLOCKING": "1",
    "HCCL_DETERMINISTIC": "1",
}


def set_seed(seed: int, deterministic: bool = False, *, device_specific: bool = False) -> None:
    """Seed `random`, NumPy, torch on every device, and TensorFlow if it is already imported.

    Args:
        seed: An integer from 0 to 2**32 - 1.
        deterministic: Also make torch and TensorFlow use deterministic algorithms, which can be
            slower.
        device_specific: Add this process's rank to the seed, so that the ranks draw different
            numbers.

    Raises:
        TypeError: `seed` is not an integer.
        ValueError: The seed is out of range.

    Example:
        >>> import torch
        >>> from pystate import set_seed
        >>> set_seed(42)
        >>> first = torch.rand(3)
        >>> set_seed(42)
        >>> torch.equal(torch.rand(3), first)
        True
    """
    try:
        seed = operator.index(seed)
    except TypeError:
        raise TypeError(f"set_seed: the seed is {seed!r}, but must be an integer.") from None
    if device_specific:
        seed += PartialState().process_index
    if not 0 <= seed < 2**32:
        raise ValueError(f"set_seed: the seed is {seed}, but NumPy needs one from 0 to 2**32 - 1.")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if deterministic:
        torch.use_deterministic_algorithms(True)
    if tensorflow := sys.modules.get("tensorflow"):
        tensorflow.random.set_seed(seed)
        if deterministic:
            tensorflow.config.experimental.enable_op_determinism()


def enable_full_determinism(seed: int, warn_only: bool = False) -> None:
    """Seed every generator and select deterministic algorithms, which are slower.

    Call this before CUDA is first used, because it also sets environment variables such as
    CUBLAS_WORKSPACE_CONFIG and CUDA_LAUNCH_BLOCKING. It turns cuDNN's benchmarking off.

    Args:
        seed: The seed for `set_seed`.
        warn_only: Let an operation that has no deterministic algorithm warn instead of raising.
    """
    set_seed(seed, deterministic=True)
    os.environ.update(_DETERMINISTIC_ENVIRONMENT)
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
