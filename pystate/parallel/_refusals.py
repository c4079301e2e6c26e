"""Makes unsupported uses of a sharded model raise a clear error.

Otherwise they would fail deep inside another library.
"""

from typing import Any, NoReturn

from torch import nn

_METHODS = "generate", "save_pretrained", "push_to_hub"
# accelerate and DDP each read one of these attributes before they wrap a model.
_READ_BY_WRAPPERS = "_is_accelerate_prepared", "_ddp_params_and_buffers_to_ignore"
_NO_WRAPPER = (
    "This model is sharded by a plan, and splits each batch itself. transformers' Trainer, "
    "accelerate and DDP would give each rank another batch, and average the gradients again. "
    "Train it with pystate.trainer.Proxy or a loop of your own, or give them the model that "
    "pystate.parallel.unshard(model) returns."
)


class _Refusal:
    """Stands in for a method, and raises when it is called."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(self._message)


class _RefusedRead(_Refusal):
    """Stands in for an attribute, and raises when it is tested or iterated over."""

    __bool__ = __iter__ = _Refusal.__call__


def add_refusals(sharded: nn.Module, devices: int) -> None:
    for name in _METHODS:
        if hasattr(type(sharded), name):
            vars(sharded)[name] = _Refusal(
                f"{name} needs the full weights, but this model is sharded by a plan. Call "
                f"plain = pystate.parallel.unshard(model) on every rank, and then plain.{name}."
            )
    if devices > 1:
        vars(sharded).update(dict.fromkeys(_READ_BY_WRAPPERS, _RefusedRead(_NO_WRAPPER)))


def remove_refusals(model: nn.Module) -> None:
    for name in (*_METHODS, *_READ_BY_WRAPPERS):
        if isinstance(vars(model).get(name), _Refusal):
            del vars(model)[name]
