"""Lists every process-wide patch that pystate makes, and applies and undoes them."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from typing import Any

_MISSING = object()

BLOCKING_COLLECTIVES = [
    f"torch.distributed:{name}"
    for name in ("all_reduce", "all_gather", "all_gather_object", "barrier", "broadcast", "reduce")
]
PATCHES = {
    # While a watch is open. The frames of an exit are gone by the time that `atexit` runs.
    "sys:excepthook": "An uncaught exception may have a NaN behind it.",
    "sys:exit": "Python has no hook for an exit, and tells `atexit` nothing of its status.",
    "_sitebuiltins:Quitter.__call__": "The same holds for `exit` and `quit`.",
    "torch.nn:RNNBase.__getstate__": "It alone would put the watch's interceptor into a pickle.",
    "torch.amp:GradScaler.step": "It shows which scaler belongs to which optimizer.",
    "torch.distributed:ProcessGroup.recv": "What another rank has sent is no data.",
    "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__": "It shows the host's batch, and "
    "the time that loading takes. A tape also pauses there, as no replay can repeat loading.",
    # While a watch looks for alerts, and from the start under `pystate run`.
    "torch.nn:Module.eval": "An alert names the line that has left a model in this mode.",
    "torch.nn:Module.load_state_dict": "No hook sees its line, or a load into a wrapper.",
    "torch.optim.lr_scheduler:LRScheduler.__init__": "No optimizer knows its schedulers.",
    "torch.utils.data.dataloader:_BaseDataLoaderIter._next_index": "It shows each pass's order.",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter.__init__": "It forks the workers.",
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch": "In those it shows what is drawn.",
    "torch.nn.utils:clip_grad_value_": "Clipping may come at the wrong time.",
    # While ranks time their steps.
    **dict.fromkeys(BLOCKING_COLLECTIVES, "A wait for other ranks is no work of this one's."),
    # While ranks that watch together are under `Join`.
    "torch.distributed.algorithms.join:Join._get_num_nonjoined_procs": "It must answer polls.",
    # While a tape is recorded.
    "torch.nn:Module._compiled_call_impl": "A module's call is a single entry.",
    "torch.autograd:Function.apply": "So is a custom Function's, or its backward would be lost.",
    "torch.autograd.function:_SingleLevelFunction.apply": "Up to torch 2.13, `apply` calls this.",
    "torch._dynamo.eval_frame:_TorchDynamoContext.__call__": "A mode would cause recompiling.",
    "torch.utils:swap_tensors": "It refuses a tensor that has a weak reference.",
    "torch.nn.utils:clip_grad_norm_": "No loss depends on it, and it calls torch for each weight.",
    "torch.nn.utils.clip_grad:_get_total_norm": "A script may have imported that name earlier.",
    "torch.nn.utils.clip_grad:_clip_grads_with_norm_": "This is the other half of its work.",
    "torch.optim:Optimizer.zero_grad": "It calls torch for each weight too.",
    "torch.distributions:Distribution.__init__": "It only validates, with many calls.",
    "torch.distributions:Distribution._validate_sample": "So does this.",
    # Under `pystate run`.
    "torch.optim:Optimizer.__init__": "There is no hook for a new optimizer.",
    "torch.optim:Optimizer.__setstate__": "Nor is there one for an optimizer that is unpickled.",
    # Under `pystate audit`. These write where no audit hook of Python's sees it.
    "torch._C:PyTorchFileWriter.__init__": "`torch.save` and `torch.export` open a file there.",
    "torch.jit._script:RecursiveScriptModule.save": "So does TorchScript.",
    "safetensors.torch:serialize_file": "So does safetensors.",
    "safetensors.numpy:serialize_file": "It imports that name twice.",
    "torch.multiprocessing.spawn:start_processes": "The ranks that it starts would be unguarded.",
    "torch.multiprocessing:start_processes": "It is exported under this name too.",
    "os:_exit": "The script would end with its own status, and no checklist.",
    # Under both; in a timeline, a replay or updates by hand; and in a watch on several ranks.
    "torch.autograd:_engine_run_backward": "Backward's roots are the step's losses.",
    # While operations are traced.
    "torch:ctc_loss": "Under a mode it refuses the CPU lengths that it otherwise takes on a GPU.",
    "torch.nn.parallel.data_parallel:parallel_apply": "Its threads do not inherit a mode.",
    "torch.nn.parallel.parallel_apply:threading": "Those threads must run one after the other.",
    "torch.cuda:CUDAGraph.replay": "A graph writes to memory where no mode sees it.",
    "torch:autocast.__init__": "A GPU's step is replayed on the CPU with CUDA's casts.",
    "torch.utils.checkpoint:_CheckpointFrame": "The planner must know what is checkpointed.",
}
"""The reason for each patch, by its module and attribute. `patched` applies no others."""

Wrap = Callable[[Any], Any]


@dataclass
class _Layer:
    """One replacement of an attribute, and what lay beneath it."""

    wrap: Wrap
    replacement: Any
    beneath: Any
    users: int = 0


_layers: dict[str, list[_Layer]] = {target: [] for target in PATCHES}
_lock = threading.RLock()


@contextmanager
def patched(target: str, wrap: Wrap) -> Iterator[None]:
    """Replace `target` with `wrap(original)` for the block. Blocks with one `wrap` share a patch.

    Blocks may end in any order. A replacement that other code has wrapped in the meantime cannot be
    taken out, so it must be harmless after its block.
    """
    layers = _layers[target]
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    owner = reduce(getattr, parents, import_module(module))
    with _lock:
        current = vars(owner).get(name, _MISSING)
        layer = next((layer for layer in layers if layer.wrap == wrap), None)
        if layer is None:
            layer = _Layer(wrap, wrap(inspect.getattr_static(owner, name)), current)
            layers.append(layer)
            setattr(owner, name, layer.replacement)
        layer.users += 1
    try:
        yield
    finally:
        with _lock:
            layer.users -= 1
            while layers and not layers[-1].users:
                if vars(owner).get(name) is (top := layers.pop()).replacement:
                    _put_back(owner, name, top.beneath)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set one object's attribute for the block. An inherited one is inherited again afterwards."""
    original = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        _put_back(owner, name, original)


def _put_back(owner: Any, name: str, original: Any) -> None:
    if original is not _MISSING:
        setattr(owner, name, original)
    elif name in vars(owner):
        delattr(owner, name)
