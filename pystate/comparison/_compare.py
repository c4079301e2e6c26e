from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from torch import Tensor, nn

from pystate._common import torch_internals
from pystate._common.model_index import owner_of, qualified
from pystate._common.text import listing
from pystate.comparison._live.compiled import as_compiled, compiled_regions, with_parts_compiled
from pystate.comparison._live.following import Measurement
from pystate.comparison._live.masks import padding_in
from pystate.comparison._live.operations import Culprit
from pystate.comparison._live.runs import RunSettings
from pystate.comparison._live.search import Search
from pystate.comparison._live.sides import Batch, Side
from pystate.comparison._live.weights import compare_weights, weights_of
from pystate.comparison._naming import Names, renamer
from pystate.comparison._plot import Point
from pystate.comparison._result import Comparison, Divergence
from pystate.comparison._rounding import describe_error

_MOST_TRACED = 16
_NO_DROPOUT = "Dropout was turned off in both, as their masks {}. Its probabilities were compared."
_NO_PADDING = "The positions that attention_mask marks as padding were left out."
_COMPILED = "That is so only when it is compiled: run eagerly, it has no such error."


def compare(
    reference: nn.Module,
    candidate: nn.Module,
    inputs: tuple[Any, ...] | Mapping[str, Any] | Tensor,
    *,
    backward: bool = False,
    names: Names = None,
    tolerance: float | None = None,
) -> Comparison:
    """Run two models on one batch, and name each module in which a difference is born.

    At each call of a module, the candidate's inputs and outputs are measured and then replaced by
    the reference's, so that no error travels. Both models are left as they were.

    Args:
        inputs: A tuple of arguments, or a dict of keyword arguments. Each model gets a copy, on
            its own device and in its own dtype.
        backward: Compare the gradients too: of the loss, or else of all outputs.
        names: For renamed modules: a dict from prefixes of the reference's names to those of the
            candidate's, or a function from the one name to the other.
        tolerance: The largest relative L2 error that is rounding, in units of the coarser dtype's
            eps. By default it is 4, and more where the reference itself magnifies rounding.

    Returns:
        A `Comparison`. Print it, or read its `close`, `first` and `divergences`.

    Raises:
        TypeError, ValueError: For a bad argument, or for weights without values.
    """
    torch_internals.require(torch_internals.COMPARE)
    if not (tolerance is None or (isinstance(tolerance, Real) and tolerance >= 0)):
        raise ValueError(f"compare: tolerance is {tolerance!r}, but must be 0 or more, in eps.")
    theirs, ours = _side_of(reference, "reference"), _side_of(candidate, "candidate")
    existing = [[*side.names.values(), *weights_of(side)] for side in (theirs, ours)]
    rename = _with_owners(renamer(names, existing[0], set(existing[1])), set(existing[1]))
    keys = {rename(name): name for name in theirs.keys.values() if name} | {"": ""}
    ours = replace(ours, keys={x: keys[name] for x, name in ours.keys.items() if name in keys})
    own_names = {key: ours.names[module] for module, key in ours.keys.items()}

    weights = compare_weights(theirs, ours, rename, tolerance)
    on_two_devices = len({x.type for side in (theirs, ours) for x in side.devices}) > 1
    is_training = any(x.training for side in (theirs, ours) for x in side.names)
    batch, drops_out = _batch_of(inputs), not (on_two_devices and is_training)
    settings = RunSettings(batch, bool(backward), drops_out, padding_in(batch[1]))
    notes = [] if settings.drops_out else [_NO_DROPOUT.format("cannot match across devices")]
    notes += [] if settings.padding is None else [_NO_PADDING]
    try:
        search = _search(Search(theirs, ours, settings, rename, tolerance), notes)
    except RuntimeError as error:
        if not weights.misshapen:
            raise
        raise ValueError(
            f"compare: the models cannot run on one batch. {weights.misshapen[0]}"
        ) from error

    explained = _explained_by(weights.owners, own_names, search)
    guilty = [one for one in search.guilty if one.owner[0] not in explained]
    traced = (
        guilty[:_MOST_TRACED] if not any(x.words and x.phase == "forward" for x in guilty) else []
    )
    culprits = dict(
        zip(map(id, traced), search.find_culprits(traced) if traced else (), strict=True)
    )
    found = [_divergence(one, own_names, culprits.get(id(one))) for one in guilty]
    found += _faults_of_the_compiler(replace(ours, keys=ours.names), search, notes)
    found.sort(key=lambda one: one.phase != "forward")

    flagged = set(map(id, search.beyond_rounding))
    points = [
        Point(
            one.place.describe(own_names, ("", -1)),
            one.phase,
            one.relative / one.eps,
            id(one) in flagged,
        )
        for one in search.measurements
    ]
    renamed = {rename(name) for name in existing[0]}
    return Comparison(
        divergences=weights.divergences + found,
        only_in_reference=[
            name for name in existing[0] if name and rename(name) not in set(existing[1])
        ],
        only_in_candidate=[name for name in existing[1] if name and name not in renamed],
        notes=list(dict.fromkeys(notes)) + _notes_on(search, own_names, weights.transposed),
        _points=weights.points + points,
    )


def _side_of(model: Any, role: str) -> Side:
    if not isinstance(model, nn.Module):
        raise TypeError(f"compare: {role} is a {type(model).__name__}, not a torch.nn.Module.")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError(f"compare: the {role} has lazy modules. Run a forward pass first.")
    return Side.of(model)


def _batch_of(inputs: Any) -> Batch:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, (tuple, list, Tensor)):
        return (inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {}
    raise TypeError(
        f"compare: inputs is a {type(inputs).__name__}, but must be a tuple of arguments or a dict "
        "of keyword arguments."
    )


def _with_owners(rename: Callable[[str], str], known: set[str]) -> Callable[[str], str]:
    """A weight follows its module, although the user's function may know only the module's name."""

    def with_owner(name: str) -> str:
        if (direct := rename(name)) in known or "." not in name:
            return direct
        by_owner = qualified(with_owner(owner_of(name)), name.rpartition(".")[2])
        return by_owner if by_owner in known else direct

    return with_owner


def _search(search: Search, notes: list[str]) -> Search:
    """Another layout or kernel draws another mask from the same random state."""
    if not (search.run().guilty and search.has_drawn and search.settings.drops_out):
        return search
    second = replace(search, settings=search.settings._replace(drops_out=False)).run()
    if [one.owner for one in second.guilty] == [one.owner for one in search.guilty]:
        return search
    notes.append(_NO_DROPOUT.format("did not match"))
    return second


def _explained_by(owners: set[str], own_names: dict[str, str], search: Search) -> set[str]:
    """The modules whose error comes from a weight that has been reported."""
    called = {own_names[x.owner[0]]: x.owner[0] for x in search.measurements}
    explained = set()
    for owner in owners:
        while owner and owner not in called:  # Its caller uses its weight, as in attention.
            owner = owner_of(owner)
        explained.add(called.get(owner, ""))
    return explained


def _divergence(one: Measurement, names: dict[str, str], culprit: Culprit | None) -> Divergence:
    place = one.place.describe(names, one.owner)
    if one.words is not None:
        message = one.words if one.phase == "forward" else f"{place} {one.words}"
    else:
        place = f"its gradient for {place}" if one.phase == "backward" else place
        message = f"{place} differs {describe_error(one.relative, one.eps)}."
    message += f" That is in its call {one.owner[1] + 1}." if one.owner[1] else ""
    found = Divergence(
        names[one.owner[0]], one.phase, one.relative / one.eps, one.relative, message
    )
    if culprit is not None and culprit.site is not None:
        found = replace(
            found, op=culprit.site.op, file=culprit.site.line[0], line=culprit.site.line[1]
        )
    return replace(found, details=tuple(culprit.details if culprit else ()))


def _faults_of_the_compiler(side: Side, like: Search, notes: list[str]) -> list[Divergence]:
    """Each is blamed on the innermost module that shows it when it is compiled by itself."""
    modules, names = (
        {name: x for x, name in side.names.items()},
        {n: n for n in side.names.values()},
    )

    def guilty_among(compiled: Side, parts: list[nn.Module]) -> list[Measurement]:
        search = _search(Search(side, compiled, like.settings, str, like.tolerance), notes)
        return [one for one in search.guilty if modules[one.owner[0]] in parts]

    def narrow(region: nn.Module, fault: Measurement) -> list[Measurement]:
        compiled, parts = with_parts_compiled(side, region, modules[fault.owner[0]])
        inner = guilty_among(compiled, parts) if parts else []
        return [found for one in inner for found in narrow(region, one)] or [fault]

    regions = compiled_regions(side)
    faults = guilty_among(as_compiled(side, regions), regions) if regions else []
    narrowed = [found for one in faults for found in narrow(modules[one.owner[0]], one)]
    return [_divergence(one, names, Culprit(None, [_COMPILED])) for one in narrowed]


def _notes_on(search: Search, names: dict[str, str], transposed: list[str]) -> list[str]:
    uneven = [
        f"{names[key]} ({theirs} and {ours})" for key, (theirs, ours) in search.uneven.items()
    ]
    kinds = {
        "Called unequally often, and so judged with their callers: {}.": uneven,
        "Given another shape, and so judged with their callers: {}.": [
            names[x] for x in search.misfits
        ],
        "Equal, but held transposed by another class: {}.": transposed,
    }
    notes = [words.format(listing(items, 4)) for words, items in kinds.items() if items]
    if not any(one.numel() for one in search.outputs):
        notes.append("The reference returns no values that can be read, so none were compared.")
    if any(one.isnan().any() for one in search.outputs):
        notes.append("The reference's output holds NaN, which hides any difference in its place.")
    return notes
