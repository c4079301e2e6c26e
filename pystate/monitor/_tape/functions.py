"""Classifies torch's functions, by their names, according to how the tape must record them."""

from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

import torch


class Effect(Enum):
    """What a function does, as far as the tape is concerned."""

    NONE = auto()
    """The function returns nothing that a loss depends on."""
    COMPUTES = auto()
    """The function computes tensors from its arguments."""
    ALLOCATES = auto()
    """The function makes a tensor that a kernel outside torch may fill."""
    IMPORTS = auto()
    """The function makes a tensor from Python's or NumPy's data."""
    SELECTS = auto()
    """The function takes a part of its first argument, which may be a whole data set."""
    WRITES = auto()
    """The function changes its first argument in place."""
    REPLACES = auto()
    """The function gives its arguments values that a replay cannot repeat, as a collective does."""
    RESCALES = auto()
    """A GradScaler changes its scale, which the replay of a skipped step still needs."""
    DIFFERENTIATES = auto()
    """The function runs backward."""


class Traits(NamedTuple):
    """What the tape needs to know about a function."""

    effect: Effect
    is_random: bool = False
    """Whether the function may draw random numbers."""


VIEWING_ATTRIBUTES = "T", "H", "mT", "mH", "data", "real", "imag"
# fmt: off
OPERATORS = (
    "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul",
    "and", "or", "xor", "lshift", "rshift",
)
_NAMES = {
    Effect.NONE: (
        "size", "stride", "dim", "numel", "item", "tolist", "numpy", "__len__", "__bool__",
        "__repr__", "__format__", "__hash__", "__deepcopy__", "__reduce_ex__", "__setstate__",
        "__array__", "__dlpack__", "_set_grad_enabled", "retain_grad", "share_memory_",
        "pin_memory",
    ),
    Effect.ALLOCATES: (
        "empty", "empty_like", "empty_strided", "new_empty", "zeros", "zeros_like", "new_zeros",
    ),
    Effect.IMPORTS: ("tensor", "as_tensor", "asarray", "from_numpy", "frombuffer", "from_file"),
    Effect.SELECTS: (
        "__getitem__", "index_select", "take", "gather", "narrow", "select", "split", "chunk",
        "tensor_split", "unbind",
    ),
    Effect.WRITES: ("__setitem__", "register_hook", *(f"__i{name}__" for name in OPERATORS)),
    Effect.REPLACES: ("set_", "resize_", "apply_", "map_", "module_load"),
    Effect.RESCALES: ("_amp_update_scale_",),
    Effect.DIFFERENTIATES: ("backward",),
}
# fmt: on
_EFFECTS = {name: effect for effect, names in _NAMES.items() for name in names}
# Optimizers, scalers and clipping call these, most with an argument for each parameter.
_UPDATE_PREFIXES = "_foreach_", "_fused_", "_amp_", "_record_function"
_RANDOM_WORDS = "dropout", "gumbel", "attention", "rrelu", "fractional", "normal", "uniform"


@lru_cache(maxsize=4096)
def traits_of(function: Any) -> Traits:
    name = getattr(function, "__name__", "").partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(function.__self__, "__name__", "")
        if name == "__get__":
            return Traits(Effect.COMPUTES if attribute in VIEWING_ATTRIBUTES else Effect.NONE)
        setters = {"data": Effect.REPLACES, "requires_grad": Effect.WRITES}
        return Traits(setters.get(attribute, Effect.NONE))
    if name.startswith(_UPDATE_PREFIXES) and name not in _EFFECTS:
        return Traits(Effect.NONE)
    if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
        return Traits(Effect.REPLACES)
    if name in _EFFECTS:
        return Traits(_EFFECTS[name])
    is_in_place = name.endswith("_") and not name.endswith("__")
    return Traits(Effect.WRITES if is_in_place else Effect.COMPUTES, _may_be_random(name))


def _may_be_random(name: str) -> bool:
    """Whether aten tags an overload of this name as random, or the name suggests that it is."""
    packet: Any = getattr(torch.ops.aten, name, None) if name[:1].isalpha() else None
    overloads = [getattr(packet, key) for key in getattr(packet, "_overload_names", ()) if key]
    if hasattr(packet, "default"):
        overloads.append(packet.default)
    is_tagged = any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)
    return is_tagged or any(word in name for word in _RANDOM_WORDS)


class Kinds(dict[Any, int]):
    """Tells the extension what each function does, by its place in the extension's `enum`."""

    def __missing__(self, function: Any) -> int:
        if len(self) > 4096:
            self.clear()
        order = [
            Effect.NONE,
            Effect.COMPUTES,
            Effect.SELECTS,
            (Effect.COMPUTES, True),
            Effect.IMPORTS,
        ]
        effect, is_random = traits = traits_of(function)
        kind = traits if is_random else effect
        return self.setdefault(function, order.index(kind) if kind in order else len(order))
