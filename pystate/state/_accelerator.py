"""`AcceleratorState`, which adds a run's precision and plugins to the process state."""

import os
import warnings
from typing import TYPE_CHECKING, Any, ClassVar

from pystate.state._control import ProcessControl, missing_attribute
from pystate.state._environment import check_precision, read_precision
from pystate.state._partial import PartialState, first_use
from pystate.state._peer import accelerate_state
from pystate.state._types import DistributedType


class AcceleratorState(ProcessControl):
    """`PartialState` plus the mixed precision and the plugins of a run. It needs no Accelerator.

    All instances share one state, which the first call sets up. pystate only stores and reports the
    plugins, and runs none of them. A plugin that is first passed in a later call is ignored with a
    warning. Once accelerate's own AcceleratorState is initialised, this class reports its live
    values, except for the ranks.

    Every attribute of `PartialState` can be read here too, as can `mixed_precision` and each
    plugin.

    Args:
        mixed_precision: "no", "fp16", "bf16" or "fp8". None reads ACCELERATE_MIXED_PRECISION, and
            means "no" if that is unset.
        cpu: Use the CPU even if there is an accelerator.
        dynamo_plugin: accelerate's settings for `torch.compile`, or None.
        deepspeed_plugin: accelerate's settings for DeepSpeed, or None.
        fsdp_plugin: accelerate's settings for FSDP, or None.
        megatron_lm_plugin: accelerate's settings for Megatron-LM, or None.
        torch_tp_plugin: accelerate's settings for tensor parallelism, or None.
        parallelism_config: accelerate's settings for the device mesh, or None.
        **kwargs: Passed to `PartialState`, such as `backend` and `timeout`.

    Raises:
        ValueError: `mixed_precision` is unknown, or it or `cpu=True` contradicts the existing
            state.
    """

    _shared_state: ClassVar[dict[str, Any]] = {}

    mixed_precision: str
    dynamo_plugin: Any
    deepspeed_plugin: Any
    fsdp_plugin: Any
    megatron_lm_plugin: Any
    torch_tp_plugin: Any
    parallelism_config: Any

    def __init__(
        self,
        mixed_precision: str | None = None,
        cpu: bool = False,
        dynamo_plugin: Any = None,
        deepspeed_plugin: Any = None,
        fsdp_plugin: Any = None,
        megatron_lm_plugin: Any = None,
        _from_accelerator: bool = False,
        *,
        torch_tp_plugin: Any = None,
        parallelism_config: Any = None,
        **kwargs: Any,
    ) -> None:
        self.__dict__ = self._shared_state
        plugins = {
            "dynamo_plugin": dynamo_plugin,
            "deepspeed_plugin": deepspeed_plugin,
            "fsdp_plugin": fsdp_plugin,
            "megatron_lm_plugin": megatron_lm_plugin,
            "torch_tp_plugin": torch_tp_plugin,
            "parallelism_config": parallelism_config,
        }
        requested = mixed_precision and check_precision(mixed_precision, "mixed_precision")
        with first_use:
            precision = self.__dict__.get("_precision") or requested or read_precision(os.environ)
            process = PartialState(cpu, **kwargs)
            if cpu and process.device.type != "cpu":
                raise _already_initialized_error("cpu=True", f"the device {process.device}")
            is_set_up = self.initialized or accelerate_state("AcceleratorState")
            if requested and is_set_up and requested != process.mixed_precision:
                raise _already_initialized_error(
                    f"mixed_precision={requested!r}", repr(process.mixed_precision)
                )
            if not self.initialized:
                self.__dict__.update(_precision=precision, _plugins=plugins)
            vars(process)["_mixed_precision"] = precision
        for name, plugin in plugins.items():
            if plugin is not None and plugin != getattr(self, name):
                warnings.warn(
                    f"{name} came too late and is ignored: pass it where the state is first made.",
                    stacklevel=2,
                )

    @property
    def initialized(self) -> bool:
        """Whether the shared state has been set up."""
        return "_plugins" in self.__dict__

    @property
    def is_fsdp2(self) -> bool:
        """Whether accelerate is initialised and uses FSDP2."""
        return bool(getattr(accelerate_state("AcceleratorState"), "is_fsdp2", False))

    @staticmethod
    def _reset_state(reset_partial_state: bool = False) -> None:
        with first_use:
            AcceleratorState._shared_state.clear()
            PartialState._shared_state.pop("_mixed_precision", None)
            if reset_partial_state:
                PartialState._reset_state()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "debug":
            PartialState().debug = value
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        precision = f"\nMixed precision type: {self.mixed_precision}\n" if self.initialized else ""
        return super().__repr__() + precision

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            return self._look_up(name)

    def _look_up(self, name: str) -> Any:
        """Find an attribute in `PartialState`, in accelerate's live state, or among the plugins."""
        if not self.initialized or name.startswith("_"):
            raise missing_attribute(self, name, self.initialized)
        process = PartialState()
        peer = accelerate_state("AcceleratorState")
        if name in vars(process):
            # Ranks are always pystate's own, so that they fit its splitting and gathering.
            sizes_agree = peer is not None and peer.num_processes == process.num_processes
            if sizes_agree and name == "distributed_type":
                return DistributedType(peer.distributed_type)
            return peer.device if sizes_agree and name == "device" else vars(process)[name]
        if name == "mixed_precision":
            return peer.mixed_precision if peer else self.__dict__["_precision"]
        live_value = getattr(peer, name, None)
        if name in self.__dict__["_plugins"]:
            return self.__dict__["_plugins"][name] if live_value is None else live_value
        if hasattr(peer, name):
            return live_value
        raise missing_attribute(self, name, True)


def _already_initialized_error(option: str, actual: str) -> ValueError:
    return ValueError(
        f"AcceleratorState has already been initialized with {actual}, and cannot be changed. "
        f"Pass {option} where the state or the Accelerator is first made."
    )
