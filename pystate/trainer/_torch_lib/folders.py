"""The output folder of SaveCheckpoint and SaveMetrics: a base path, and a namespace inside it."""

import os

PathLike = str | os.PathLike[str]

_chosen: dict[str, str] = {}


def join_path(*parts: PathLike) -> str:
    """Join `parts` into an absolute path."""
    return os.path.abspath(os.path.join(*parts))


def safe_makedirs(path: PathLike) -> None:
    """Create the folder `path` and its parents, unless they exist."""
    os.makedirs(path, exist_ok=True)


def set_base_path(path: PathLike) -> None:
    """Create `path`, and make it this process's base folder for SaveCheckpoint and SaveMetrics."""
    safe_makedirs(path)
    _chosen["base"] = join_path(path)


def set_namespace(name: str) -> None:
    """Create the subfolder `name` in the base path, and make it the output folder.

    Raises:
        ValueError: `set_base_path` has not been called.
    """
    safe_makedirs(join_path(_base_path(), name))
    _chosen["namespace"] = name


def get_namespace_path() -> str:
    """Return the absolute path of the output folder: the base path, joined with any namespace.

    Raises:
        ValueError: `set_base_path` has not been called.
    """
    return join_path(_base_path(), _chosen.get("namespace", ""))


def get_checkpoint_path() -> str:
    """Return the folder that SaveCheckpoint writes to: "checkpoint" in `get_namespace_path()`."""
    return join_path(get_namespace_path(), "checkpoint")


def get_metric_path() -> str:
    """Return the default file of SaveMetrics: "metrics.json" in `get_namespace_path()`."""
    return join_path(get_namespace_path(), "metrics.json")


def get_log_path() -> str:
    """Return the path of "runtime.log" in `get_namespace_path()`. pystate does not write to it."""
    return join_path(get_namespace_path(), "runtime.log")


def _base_path() -> str:
    if "base" not in _chosen:
        raise ValueError("There is no output folder yet. Call set_base_path(path) first.")
    return _chosen["base"]
