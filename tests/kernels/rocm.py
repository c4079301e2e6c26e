"""Imitates ROCm, where a tensor is CUDA's to torch, but has another device type in DLPack."""

import ctypes

import torch

CUDA, ROCM = 2, 10
NAME = b"dlpack_exchange_api"


class Described(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = ("data", ctypes.c_void_p), ("device_type", ctypes.c_int32)


ViewOf = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(Described))


class ExchangeApi(ctypes.Structure):
    _fields_ = ("before", ctypes.c_void_p * 5), ("view_of", ViewOf), ("after", ctypes.c_void_p)


_kept = []


def imitate():
    """Replaces torch's table of DLPack functions. Call this before pystate's extension loads."""
    unpack, pack = ctypes.pythonapi.PyCapsule_GetPointer, ctypes.pythonapi.PyCapsule_New
    unpack.restype, pack.restype = ctypes.POINTER(ExchangeApi), ctypes.py_object
    original = unpack(ctypes.py_object(torch.Tensor.__dlpack_c_exchange_api__), NAME).contents

    def view_of(tensor, described):
        try:
            original.view_of(tensor, described)
        except Exception:
            return -1
        if described.contents.device_type == CUDA:
            described.contents.device_type = ROCM
        return 0

    api = ExchangeApi(original.before, ViewOf(view_of), original.after)
    _kept.append(api)
    torch.Tensor.__dlpack_c_exchange_api__ = pack(ctypes.byref(api), NAME, None)
