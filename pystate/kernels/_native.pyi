from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.cuda import Stream

from pystate.kernels._result import Scan

compiler: str
openmp: bool
cuda_version: str | None
cuda_architectures: str
tally_words: int
capture_refused: str

def select_isa(name: str, /) -> None: ...
def active_isa() -> str: ...
def available_isas() -> list[str]: ...
def has_memory(tensor: object, /) -> bool: ...
def can_scan(tensor: object, /) -> bool: ...
def try_scan(tensor: object, /) -> Scan | None: ...
def norms(tensors: tuple[Tensor | None, ...], out: Tensor, /) -> list[int]: ...
def stats(
    x: Tensor,
    previous: Tensor | None,
    partials: Tensor,
    low: float,
    high: float,
    rtol: float,
    atol: float,
    /,
) -> None: ...
def copy_bytes(out: Any, source: Any, /) -> bool: ...
def pad_concat(
    parts: tuple[Any, ...],
    in_graph: bool,
    left: bool,
    prepare: Callable[[list[int], bool], tuple[Any, bytes]],
    /,
) -> Any: ...
def reorder(
    out: Any,
    chunks: tuple[Any, ...],
    ranks: int,
    rank_step: int,
    row_step: int,
    done: int,
    padding: bytes,
    left: bool,
    /,
) -> bool: ...

class ScanLog:
    def __init__(self, pages_on_cpu: bool, /) -> None: ...
    def append(self, items: Sequence[object], /) -> bool | None: ...
    def append_tree(self, tree: object, /) -> tuple[Any, int, bool | list[Tensor]]: ...
    def add_page(self, records: Tensor, stream: Stream | None, /) -> None: ...
    def room_for(self, tensor: Tensor, /) -> int: ...
    def unread(self) -> list[tuple[Tensor, Stream | None, int, int]]: ...
    def read(self, copies: list[Tensor], dispensable: int, /) -> list[Any]: ...
