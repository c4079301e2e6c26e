"""The six process-wide settings that steer the search."""

from dataclasses import asdict, dataclass, replace
from typing import Any


@dataclass(frozen=True)
class SearchSettings:
    fully_use_devices: bool = True
    elementwise_op_strategy_follow: bool = False
    enable_algo_approxi: bool = False
    algo_approxi_epsilon: float = 0.1
    tensor_slice_align_enable: bool = False
    tensor_slice_align_size: int = 16


_DEFAULTS = asdict(SearchSettings())
_current = SearchSettings()


def current_settings() -> SearchSettings:
    return _current


def set_algo_parameters(**kwargs: bool | int | float) -> None:
    """Changes settings for every later `plan`. A call that is refused changes none.

    Args:
        fully_use_devices: cut an operation over all devices or over none. True.
        elementwise_op_strategy_follow: use an elementwise result as it is cut. False.
        enable_algo_approxi: search only a sample of each operation's candidates. False.
        algo_approxi_epsilon: in (0, 1]; the sample has ceil(1 / epsilon) candidates. 0.1.
        tensor_slice_align_enable: cut a matrix product only into aligned slices. False.
        tensor_slice_align_size: in [1, 1024]; divides an aligned slice's last dimension. 16.
    """
    global _current
    for key, value in kwargs.items():
        _check_key("set_algo_parameters", key)
        kind = type(_DEFAULTS[key])
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            raise TypeError(
                f"set_algo_parameters: {key} is {value!r}, but must be of type {kind.__name__}, "
                f"such as {_DEFAULTS[key]!r}."
            )
    values: dict[str, Any] = {key: type(_DEFAULTS[key])(value) for key, value in kwargs.items()}
    changed = replace(_current, **values)
    if not 0 < changed.algo_approxi_epsilon <= 1:
        raise ValueError(
            f"set_algo_parameters: algo_approxi_epsilon is {changed.algo_approxi_epsilon}, "
            "but must be above 0 and at most 1."
        )
    if not 1 <= changed.tensor_slice_align_size <= 1024:
        raise ValueError(
            f"set_algo_parameters: tensor_slice_align_size is {changed.tensor_slice_align_size}, "
            "but must be from 1 to 1024."
        )
    _current = changed


def get_algo_parameters(attr_key: str) -> Any:
    """The present value of one setting."""
    _check_key("get_algo_parameters", attr_key)
    return getattr(_current, attr_key)


def reset_algo_parameters() -> None:
    """Puts all six settings back to their defaults."""
    global _current
    _current = SearchSettings()


def _check_key(caller: str, key: object) -> None:
    if not isinstance(key, str) or key not in _DEFAULTS:
        raise ValueError(f"{caller}: {key!r} is not a setting. Use one of {', '.join(_DEFAULTS)}.")
