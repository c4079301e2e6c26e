"""Says what has filled the memory. It only reads sizes, and allocates nothing on the device."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from pystate._common.distributed import CPU, local
from pystate._common.nested import tensors_in
from pystate._common.subclasses import plain_parts
from pystate._common.text import counted, size_in_words
from pystate._instrument.holders import Holder, find_holders
from pystate.kernels._unwrap import has_storage
from pystate.monitor._crashes.differences import describe_size
from pystate.monitor._crashes.scene import Diagnosis, Scene
from pystate.monitor._step.memory import periods_of, used_bytes

OUT_OF_MEMORY = "out of memory"
_NOTABLE_SHARE = 0.1
_LEAST_GRAPHS = 3
_FOR_HOLDERS = "Keep only what you need: loss.item(), or tensor.detach().cpu()."


def diagnose_memory(scene: Scene) -> Diagnosis:
    device, run = _device_of(scene), scene.run
    where = "the host" if device == CPU else str(device)
    found = Diagnosis(OUT_OF_MEMORY, f"out of memory on {where}, {scene.where}")
    used = used_bytes(device)
    parts = _parts_on(scene, device)
    # Its copies lie where the batches do, unless a large one has been moved to the host.
    own = scene.step.calls.used_bytes if scene.step.calls else 0
    own += sum(call.nbytes for call in scene.step.failed_calls)
    own += run.tape.registry.budget.used if run.tape else 0
    rest = max(0, used - sum(parts.values()))
    split = ", ".join(f"{name} {size_in_words(nbytes)}" for name, nbytes in parts.items())
    found.facts = [
        f"{size_in_words(used)} are in use: {split}, and {size_in_words(rest)} for the rest, such "
        f"as activations. pystate's copies are at most {size_in_words(min(own, rest))} of that.",
        *_outside_torch(device, used),
        *filter(None, [size := describe_size(scene)]),
    ]
    growth = _growth(scene, device, used)
    holder = _largest_holder(scene, device, used)
    found.facts += filter(None, [growth, holder])
    if not growth and len(run.memory.readings) > 2:
        found.facts.append("Memory had not been growing from update to update.")

    call = scene.calls[-1] if scene.calls else None
    if call and call.grad_enabled and call.module in call.in_eval and run.idle.trained_module:
        found.facts.append("The model was called in eval mode, but with gradients on.")
        found.advice = "Evaluate under torch.no_grad()."
    elif holder:
        found.advice = _FOR_HOLDERS
    elif size and "largest so far" in size:
        found.advice = "Limit the size of a batch, as by truncating long samples."
    elif scene.phase == "optimizer" or sum(parts.values()) > 4 * rest:
        found.advice = "Shard the model or the optimizer's state, or train fewer weights."
    elif not growth:
        found.advice = "Use smaller batches with accumulation, or checkpoint the activations."
    return found


def _device_of(scene: Scene) -> torch.device:
    if not torch.cuda.is_initialized() or not re.search(r"CUDA|CUBLAS|CUDNN|HIP", scene.text, re.I):
        return CPU
    named = re.search(r"GPU (\d+)", scene.text)
    return torch.device("cuda", int(named[1]) if named else torch.cuda.current_device())


def _parts_on(scene: Scene, device: torch.device) -> dict[str, int]:
    inventory = scene.run.inventory
    seen: set[Any] = set()

    def bytes_of(tensors: Iterable[Any]) -> int:
        plain = (
            x for one in tensors if one is not None for x in plain_parts("", local(one)).values()
        )
        storages = {x.untyped_storage() for x in plain if has_storage(x) and x.device == device}
        new = storages - seen
        seen.update(new)
        return sum(storage.nbytes() for storage in new)

    weights = [*inventory.model_index.parameters().values(), *inventory.parameters()]
    states = [list(getattr(one.inner, "state", {}).values()) for one in inventory.optimizers]
    return {
        "weights": bytes_of([*weights, *inventory.model_index.buffers().values()]),
        "gradients": bytes_of(weight.grad for weight in weights if weight.is_leaf),
        "optimizer state": bytes_of(tensors_in(states)),
    }


def _outside_torch(device: torch.device, used: int) -> list[str]:
    facts = []
    with suppress(RuntimeError, ValueError):
        free, total = torch.cuda.mem_get_info(device)
        reserved = torch.cuda.memory_reserved(device)
        if reserved - used > _NOTABLE_SHARE * total:
            facts.append(f"{size_in_words(reserved - used)} more are reserved by torch, in pieces.")
        if (others := total - free - reserved) > _NOTABLE_SHARE * total:
            facts.append(
                f"Other programs, or libraries beside torch, hold {size_in_words(others)}."
            )
    return facts


def _growth(scene: Scene, device: torch.device, used: int) -> str | None:
    """The first readings are left out, since the optimizer's state is made after them."""
    readings = [one for one in scene.run.memory.readings if one.updates >= 2][-4:]
    sizes = [one.used.get(device, 0) for one in readings]
    if (
        len(sizes) < 2
        or sorted(set(sizes)) != sizes
        or sizes[-1] - sizes[0] < used * _NOTABLE_SHARE / 2
    ):
        return None
    return (
        f"Memory had been growing: from {size_in_words(sizes[0])} in step {readings[0].step:,} to "
        f"{size_in_words(sizes[-1])} in step {readings[-1].step:,}."
    )


def _largest_holder(scene: Scene, device: torch.device, used: int) -> str | None:
    holders = find_holders(scene.frames, scene.run.inventory.model_index.names)
    lists = [one for one in holders if (one.length or 0) >= _LEAST_GRAPHS]
    largest = max(lists, key=lambda one: one.nbytes[device], default=None)
    if largest is not None and largest.nbytes[device] >= _NOTABLE_SHARE * used:
        size = size_in_words(largest.nbytes[device])
        return f"{_named(largest)} holds {counted(largest.length or 0, 'item')}, of about {size}."
    # Graphs that backward has not freed hold their activations.
    marks = list(scene.run.memory.call_marks)
    for holder in holders:
        if (count := len(periods_of(holder.node_numbers, marks))) >= _LEAST_GRAPHS:
            return f"{_named(holder)} keeps the graphs of at least {count} calls of the model."
    return None


def _named(holder: Holder) -> str:
    file, line = holder.line
    return f"`{holder.name}`" + (f", which grows at {file}:{line}," if file else "")
