"""The output folder of SaveCheckpoint and SaveMetrics: a base path, and a namespace in it."""

import os

PathLike = str | os.PathLike[str]

_chosen: dict[str, str] = {}


def join_path(*parts: PathLike) -> str:
    return os.path.abspath(os.path.join(*parts))


def safe_makedirs(path: PathLike) -> None:
    os.makedirs(path, exist_ok=True)


def set_base_path(path: PathLike) -> None:
    safe_makedirs(path)
    _chosen["base"] = join_path(path)


def set_namespace(name: str) -> None:
    safe_makedirs(join_path(_base_path(), name))
    _chosen["namespace"] = name


def get_namespace_path() -> str:
    return join_path(_base_path(), _chosen.get("namespace", ""))


def get_checkpoint_path() -> str:
    return join_path(get_namespace_path(), "checkpoint")


def get_metric_path() -> str:
    return join_path(get_namespace_path(), "metrics.json")


def get_log_path() -> str:
    return join_path(get_namespace_path(), "runtime.log")


def _base_path() -> str:
    if "base" not in _chosen:
        raise ValueError("There is no output folder yet. Call set_base_path(path) first.")
    return _chosen["base"]
