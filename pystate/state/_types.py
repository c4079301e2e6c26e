"""The enum of distributed setups."""

from enum import Enum


class DistributedType(str, Enum):
    """The kind of distributed setup. Each member equals accelerate's member of the same name.

    pystate itself detects NO, MULTI_CPU, and the MULTI_ member for the type of accelerator.
    DEEPSPEED, FSDP, MEGATRON_LM and XLA appear only where `AcceleratorState` reports accelerate's
    value. TPU is an older name for XLA.
    """

    NO = "NO"
    MULTI_CPU = "MULTI_CPU"
    MULTI_GPU = "MULTI_GPU"
    MULTI_HPU = "MULTI_HPU"
    MULTI_MLU = "MULTI_MLU"
    MULTI_MUSA = "MULTI_MUSA"
    MULTI_NEURON = "MULTI_NEURON"
    MULTI_NPU = "MULTI_NPU"
    MULTI_SDAA = "MULTI_SDAA"
    MULTI_XPU = "MULTI_XPU"
    DEEPSPEED = "DEEPSPEED"
    FSDP = "FSDP"
    MEGATRON_LM = "MEGATRON_LM"
    XLA = "XLA"
    TPU = "XLA"

    @classmethod
    def _missing_(cls, value: object) -> "DistributedType | None":
        return cls.XLA if value == "TPU" else None
