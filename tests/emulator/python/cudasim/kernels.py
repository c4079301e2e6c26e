"""Chooses what stands in for each of aten's CUDA kernels."""

import atexit
import ctypes
import os
import time
import warnings
from functools import partial

import torch

from cudasim import attention, cells

# These launch nothing, so torch's own CUDA code does all their work.
KEPT = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"),
    *("view", "view_as_real", "view_as_complex", "as_strided", "_reshape_alias", "unfold"),
    *("_efficientzerotensor", "_local_scalar_dense", "_fused_sdp_choice"),
    *("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"),
}
# These are composite, but launch kernels without going through the dispatcher again.
COMPOSITE = "copy_", "convolution", "convolution_backward"
# A sparse tensor has no twin on the CPU, so these run on copies.
SPARSE = {
    "CUDA": ("_to_sparse", "_to_sparse.sparse_dim", "_to_sparse_csr"),
    "SparseCUDA": ("_coalesce", "_to_dense", "add.Tensor", "add_.Tensor"),
    "SparseCsrCUDA": ("_to_dense", "_to_sparse", "_to_sparse.sparse_dim"),
}

_library = torch.library.Library("aten", "IMPL")


def replace_kernels():
    replace = ctypes.PyDLL(f"{os.environ['CUDASIM_BUILD']}/libcudasim_aten.so").cudasim_replace
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        name, _, overload = full_name.partition(".")
        if name.startswith("aten::") and name.removeprefix("aten::") not in KEPT:
            replace(name.encode(), overload.encode(), True)
    for name in COMPOSITE:
        replace(f"aten::{name}".encode(), b"", False)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is being overridden.
        _register("_fused_rms_norm_backward", _rms_norm_backward)
        for name, function in (attention.KERNELS | cells.KERNELS).items():
            _register(name, function)
        for key, names in SPARSE.items():
            for name in names:
                _register(name, partial(_on_copies, name.partition(".")[0]), key)
    torch._C._set_cudnn_enabled(False)
    torch._C._set_sdp_use_cudnn(False)
    torch.cuda._sleep = lambda cycles: None
    # Autograd's thread needs the GIL once after a backward, and aborts if Python has ended by then.
    # Here the main thread never stops to wait for a GPU, so it may not have had a turn.
    atexit.register(time.sleep, 0.1)


def _register(name, function, key="CUDA"):
    def kernel(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
            return function(*args, **kwargs)

    _library.impl(name, kernel, key)


def _on_copies(name, *args, **kwargs):
    copies = [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args]
    result = getattr(torch.ops.aten, name)(*copies, **kwargs).to(args[0].device)
    return args[0].copy_(result) if name.endswith("_") else result


def _rms_norm_backward(*args):
    from torch._decomp import decomposition_table

    return decomposition_table[torch.ops.aten._fused_rms_norm_backward.default](*args)
