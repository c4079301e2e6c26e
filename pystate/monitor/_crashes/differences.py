"""Says what an operation was given, and how the batch differs from earlier ones."""

import math
import re
from collections.abc import Iterator

from pystate._common.text import counted, dtype_name
from pystate.monitor._crashes.scene import Diagnosis, Scene, name_of
from pystate.monitor._records.recording import RecordedCall
from pystate.monitor._step.forms import Form, form_of, tensors_by_path

SHAPE, DTYPE, DEVICE, CRASH = "shape", "dtype", "device", "crash"
_KINDS = {
    CRASH: r"to satisfy the constraint|within the support",
    DEVICE: r"same device|\(torch\.cuda\.\w+\).*\(torch\.[A-Z]|\(torch\.[A-Z]\w+\).*\(torch\.cuda"
    r"|can't convert cuda|on (cpu|cuda)",
    DTYPE: r"dtype|scalar types?|type \(|not implemented for|can't be cast|Found type",
    SHAPE: r"shape|size|dimension|channel|\d+D|too many indices|must match|should contain \d",
}
_KNOWN = {
    r"backward through the graph a second time": (
        "backward has reached the graph of an earlier pass",
        "Detach what is carried from step to step, such as a hidden state or a running sum.",
    ),
    r"modified by an inplace operation": (
        "a tensor that backward needs was changed in place",
        "Use the operation's out-of-place form, and step an optimizer only after every backward "
        "that uses its weights.",
    ),
    r"does not require grad and does not have a grad_fn": (
        "the loss has no graph",
        "Look for no_grad, detach, item or argmax on its way, or for a model that is all frozen.",
    ),
    r"implicitly created only for scalar outputs": (
        "the loss is no scalar",
        "Take its mean or its sum before backward.",
    ),
}
_FOR_ONE_ROW = (
    "If this is an epoch's last batch, give the loader drop_last=True, or allow for its size."
)


def diagnose_form(scene: Scene) -> Diagnosis:
    for words, (summary, advice) in _KNOWN.items():
        if words in scene.text:
            return Diagnosis(CRASH, summary, advice=advice)
    kind = next((kind for kind, words in _KINDS.items() if re.search(words, scene.text)), CRASH)
    what = "an error" if kind == CRASH else f"a {kind} error"
    found = Diagnosis(kind, f"{what} {scene.where}")
    found.facts = [fact for call in scene.calls for fact in _differences(scene, call)][:4]
    if re.search(r"(Long|Byte),? but (found|got) (Float|Double)", scene.text):
        found.advice = "Class labels must be int64: convert them with .long()."
    elif any("dimension 0" in fact for fact in found.facts) and _has_fewer_rows(scene):
        found.advice = _FOR_ONE_ROW
    if not found.facts and scene.calls:
        count = len(_earlier_forms(scene, scene.calls[-1]))
        if count and scene.inputs:
            found.facts = [
                "The model's inputs have the shapes and dtypes of earlier batches, so look at the "
                "operands, and at what lies outside those inputs."
            ]
        elif not earlier_shapes(scene, scene.calls[-1]):
            found.facts = ["This is the first batch that the watch has seen."]
    return found


def earlier_shapes(scene: Scene, call: RecordedCall) -> list[tuple[int, ...]]:
    """Those of the first tensor, in all earlier calls of this module in the same grad mode."""
    return [
        shape
        for (module, grad_enabled, shape), number in scene.run.forms.first_calls.items()
        if (module, grad_enabled) == (call.module, call.grad_enabled) and number < scene.last_call
        if shape
    ]


def first_shape(call: RecordedCall) -> tuple[int, ...]:
    tensors = tensors_by_path((call.args, call.kwargs)).values()
    return next((tuple(tensor.shape) for tensor in tensors if tensor.ndim), ())


def describe_size(scene: Scene) -> str | None:
    """Whether the batch is larger than any before it."""
    if not scene.calls or not (shape := first_shape(call := scene.calls[-1])):
        return None
    if not (earlier := earlier_shapes(scene, call)):
        mode = "" if call.grad_enabled else " without gradients"
        return f"This is the first batch{mode}, of shape {list(shape)}."
    largest = max(earlier, key=math.prod)
    ratio = math.prod(shape) / max(1, math.prod(largest))
    if ratio <= 1:
        return f"This batch, of shape {list(shape)}, is no larger than earlier ones."
    return (
        f"This batch is the largest so far: its shape is {list(shape)}, which is {ratio:.3g} times "
        f"the earlier largest, {list(largest)}."
    )


def _has_fewer_rows(scene: Scene) -> bool:
    shape, earlier = first_shape(scene.calls[-1]), earlier_shapes(scene, scene.calls[-1])
    return bool(shape and earlier) and shape[0] < min(one[0] for one in earlier)


def _earlier_forms(scene: Scene, call: RecordedCall) -> list[dict[tuple[object, ...], Form]]:
    """A step function is sampled before its model's call has got a number."""
    has_called = len(scene.calls) > 1
    latest = scene.last_call + (call.module is None and not has_called)
    samples = scene.run.forms.samples
    return [x.forms for x in samples if x.module == call.module and x.number < latest]


def _differences(scene: Scene, call: RecordedCall) -> Iterator[str]:
    if (
        call.module is not None
        and len(scene.calls) > 1
        and any(_differences(scene, scene.calls[0]))
    ):
        return  # The step function's batch has shown it.
    samples = _earlier_forms(scene, call)
    known_shapes = earlier_shapes(scene, scene.calls[-1])
    tensors = tensors_by_path((call.args, call.kwargs))
    basis = f"in the {counted(len(samples), 'earlier batch')} sampled"
    for path in samples[-1] if samples and call.grad_enabled else ():
        if path not in tensors and all(path in sample for sample in samples):
            yield f"{name_of(call, path)} is missing, but was there {basis}."
    for path, tensor in tensors.items():
        form, name = form_of(tensor), name_of(call, path)
        if not (earlier := [sample[path] for sample in samples if path in sample]):
            continue
        dtypes, devices, shapes = map(set, zip(*earlier, strict=True))
        if form.dtype not in dtypes:
            now, before = dtype_name(form.dtype), dtype_name(earlier[-1].dtype)
            yield f"{name} is {now}, but was {before} {basis}."
        if form.device not in devices:
            yield f"{name} is on {form.device}, but was on {earlier[-1].device} {basis}."
        if form.shape in known_shapes:
            continue
        alike = [shape for shape in shapes if len(shape) == len(form.shape)]
        fact = f"{name} has the shape {list(form.shape)}"
        if not alike:
            yield f"{fact}, but had {list(earlier[-1].shape)} {basis}."
        changes = [
            f"dimension {index} was {min(sizes)}" + f" to {max(sizes)}" * (min(sizes) < max(sizes))
            for index, (size, sizes) in enumerate(
                zip(form.shape, zip(*alike, strict=True), strict=False)
            )
            if not min(sizes) <= size <= max(sizes)
        ]
        if changes:
            yield f"{fact}, but {' and '.join(changes)} {basis}."
