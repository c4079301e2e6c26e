"""The six process-wide settings that steer the search."""

from dataclasses import asdict, dataclass, replace
from typing import Any


@dataclass(frozen=True)
class SearchSettings:
    """The settings that `set_algo_parameters` describes, with their defaults."""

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
    """Change the planner's search settings, for every later `plan` in this process.

    The names and defaults are MindSpore's. A call that raises changes nothing.

    Args:
        **kwargs: Any of the following settings.
        fully_use_devices: Shard each operation over all devices or over none. This does not
            restrict how parameters are stored. Default: True.
        elementwise_op_strategy_follow: Forbid resharding the result of a function of one tensor,
            such as an activation, a cast, softmax or dropout. Default: False.
        enable_algo_approxi: Search only a sample of each operation's candidates. The plan may be
            much worse. Default: False.
        algo_approxi_epsilon: A float in (0, 1]. The sample has `ceil(1 / epsilon)` candidates.
            Default: 0.1.
        tensor_slice_align_enable: Shard a matrix product only if its shards are aligned.
            Default: False.
        tensor_slice_align_size: An int from 1 to 1024. A shard is aligned if its last dimension
            is a multiple of this. Default: 16.

    Raises:
        TypeError: A value does not have the type of its default.
        ValueError: A name is not a setting, or a value is out of range.

    Example:
        >>> from pystate import parallel
        >>> parallel.set_algo_parameters(fully_use_devices=False)
        >>> parallel.get_algo_parameters("fully_use_devices")
        False
        >>> parallel.reset_algo_parameters()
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
    """Return the current value of one search setting.

    Args:
        attr_key: The setting's name, as listed in `set_algo_parameters`.

    Raises:
        ValueError: `attr_key` is not a setting.
    """
    _check_key("get_algo_parameters", attr_key)
    return getattr(_current, attr_key)


def reset_algo_parameters() -> None:
    """Reset all settings of `set_algo_parameters` to their defaults."""
    global _current
    _current = SearchSettings()


def _check_key(caller: str, key: object) -> None:
    if not isinstance(key, str) or key not in _DEFAULTS:
        raise ValueError(f"{caller}: {key!r} is not a setting. Use one of {', '.join(_DEFAULTS)}.")
