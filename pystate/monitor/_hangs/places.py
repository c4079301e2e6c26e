"""Reads a thread's stack, and tells from it which line of the script is running and in what."""

import ast
import gc
import linecache
import os
import re
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from types import FrameType

from pystate._common.lines import is_outside_torch_and_pystate, is_user_code
from pystate._common.stack_dumps import StackLine
from pystate.monitor._hangs.standing import Place

_EXCUSES = {
    "is in a debugger": r"/[bp]db\.py|/(debugpy|_pydevd_bundle|ipdb|pudb)/",
    "is idle": r"/(ipykernel|IPython|_pyrepl|marimo|gradio|uvicorn|matplotlib|tkinter)/"
    r"|/python[\d.]+/(code|socketserver|getpass)\.py",
}
_COMPILER = re.compile(r"/_dynamo/convert_frame\.py|/_inductor/(compile_fx|async_compile)\.py")
_PROMPT = re.compile(r"\binput\(")
_ASKS_FOR_THE_RANK = re.compile(r"rank|main_process|master|is_main|(global|process)_zero", re.I)
_IS_DISTRIBUTED = re.compile(r"rank['\"\])]* (!= -1|>= 0|> -1|is not None)", re.I)
_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
_LOADER = os.path.join("torch", "utils", "data", "dataloader.py")


def current_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame. Let go of them soon: they keep their variables alive."""
    was_enabled = gc.isenabled()
    gc.disable()  # A collection inside this call can deadlock Python 3.11.
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


def frames_from(frame: FrameType | None) -> list[FrameType]:
    return [] if frame is None else [one for one, _ in traceback.walk_stack(frame)]


def stack_of(frame: FrameType | None) -> list[StackLine]:
    return [
        StackLine(x.f_code.co_filename, x.f_lineno or 0, x.f_code.co_name)
        for x in frames_from(frame)
    ]


def is_the_scripts(file: str) -> bool:
    """The compilers' generated files lie outside any package too."""
    return is_user_code(file) and not re.search(r"torchinductor_|^<eval_with_key>", file)


def place_in(stack: Sequence[StackLine]) -> Place | None:
    """The innermost line of the script's own code, or else of a library other than torch."""
    own = (frame for frame in stack if is_the_scripts(frame.file))
    others = (x for x in stack if "-packages" in x.file and is_outside_torch_and_pystate(x.file))
    frame = next(own, None) or next(others, None)
    return frame and Place(*frame[:2], linecache.getline(*frame[:2]).strip()[:100])


def excuse_in(stack: Sequence[StackLine]) -> str | None:
    """A notebook's frames excuse a thread only if none of the script's lies inside them."""
    if not stack:
        return "is idle"
    if any(_COMPILER.search(frame.file) for frame in stack):
        return "is compiling"
    for frame in stack:
        if is_the_scripts(frame.file):
            is_asking = frame is stack[0] and _PROMPT.search(linecache.getline(*frame[:2]))
            return "waits for input" if is_asking else None
        for excuse, files in _EXCUSES.items():
            if re.search(files, frame.file):
                return excuse
    return None


def blocking_call_in(stack: Sequence[StackLine]) -> str | None:
    return next((x.function for x in reversed(stack) if x.file.endswith(_C10D)), None)


def is_loader(file: str) -> bool:
    return file.endswith(_LOADER)


def condition_on_rank(stack: Sequence[StackLine]) -> str | None:
    """The innermost `if` that asks for the rank, around any of the script's lines in the stack."""
    own = (frame for frame in stack if is_the_scripts(frame.file))
    around = (test for x in own for lines, test in _tests_of_rank(x.file) if x.line in lines)
    return next(around, None)


@lru_cache(maxsize=32)
def _tests_of_rank(file: str) -> list[tuple[range, str]]:
    """Each with the lines that it governs, inner ones first."""
    found = []
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            test = ast.unparse(node.test) if isinstance(node, ast.If) else ""
            if isinstance(node, ast.If) and _ASKS_FOR_THE_RANK.search(
                _IS_DISTRIBUTED.sub("", test)
            ):
                found.append((range(node.body[0].lineno, (node.end_lineno or 0) + 1), test[:80]))
    return found[::-1]
