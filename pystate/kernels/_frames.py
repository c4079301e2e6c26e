"""Finds the lines that led to the current call, without a Python loop over the frames."""

from collections.abc import Callable
from functools import partial

from pystate._common.lines import Line, is_outside_torch_and_pystate, is_user_code
from pystate.kernels._extension import native


class _Owners(dict[str, int]):
    """Maps a file to 0 if it is torch's or pystate's, 1 if another library's, 2 if the user's."""

    def __missing__(self, file: str) -> int:
        return self.setdefault(file, is_outside_torch_and_pystate(file) + is_user_code(file))


FILE_OWNERS = _Owners()
calling_lines: Callable[[], tuple[Line, Line]] = partial(native.calling_lines, FILE_OWNERS)
"""Returns the innermost line outside torch and pystate, and the innermost outside all libraries."""
