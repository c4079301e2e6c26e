"""Loads YAML safely and within limits. Unquoted scalars stay `Word`s, for their fields to read."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import yaml

from pystate.arguments._files import MAX_LEVELS, TOO_DEEP, first_repeat
from pystate.arguments._words import Word

MAX_VALUES_FROM_ALIASES = 100_000

_WORD = "!word"
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")

if TYPE_CHECKING:
    _SafeLoader = yaml.SafeLoader
else:
    _SafeLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):
    """A safe loader that makes a `Word` of each unquoted scalar except null and the merge key."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        return _WORD if kind is yaml.ScalarNode and implicit[0] and tag not in _KEPT_TAGS else tag

    def construct_word(self, node: yaml.ScalarNode) -> Word:
        if node.value[:1] in "“‘„" and node.value[-1:] in "”’“":  # noqa: RUF001
            raise ValueError(
                f"line {_line(node)}: {node.value[:60]} is in curly quotes, which "
                "would become part of the value. Use straight ones."
            )
        return Word(node.value)


_Loader.add_constructor(_WORD, _Loader.construct_word)


def load_yaml(text: str) -> Any:
    try:
        _check_structure(text)
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and has its own limit.
            raise ValueError(TOO_DEEP) from None
        mark = error.problem_mark or error.context_mark
        assert mark is not None
        line = [*text.split("\n"), ""][min(mark.line, text.count("\n") + 1)]
        advice = " Indent with spaces, not tabs." if "\t" in line else ""
        raise ValueError(
            f"line {mark.line + 1} cannot be read as YAML ({error.problem}): "
            f"{line.strip()[:80]!r}.{advice}"
        ) from None
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # as from `!!bool maybe`
        raise ValueError(f"it cannot be read as YAML ({' '.join(str(error).split())}).") from None
    if len(documents) > 1:
        raise ValueError(f"it holds {len(documents)} documents. Remove the '---' between them.")
    return documents[0] if documents else None


@dataclass
class _YamlNode:
    """The number of values in a node and its nesting depth, once its aliases are expanded."""

    anchor: str | None = None
    size: int = 1
    height: int = 0


def _check_structure(text: str) -> None:
    """Check depth, alias expansion and duplicate keys on the parser's events.

    This comes before loading, because building a deep or exponentially large document is what does
    the harm.
    """
    stack: list[tuple[_YamlNode, list[Any]]] = [(_YamlNode(), [])]
    anchors: dict[str | None, _YamlNode] = {}
    from_aliases = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((_YamlNode(event.anchor, height=1), [event]))
            if len(stack) > MAX_LEVELS + 1:
                raise ValueError(TOO_DEEP)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            node, (start, *children) = stack.pop()
            if isinstance(start, yaml.MappingStartEvent):
                _check_keys(children[::2])
            anchors[node.anchor] = node
        elif isinstance(event, yaml.ScalarEvent):
            node = anchors[event.anchor] = _YamlNode()
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ValueError(
                    f"line {_line(event)}: the alias *{event.anchor} names no finished "
                    "anchor above it. If it is text, put it in quotes."
                )
            node = anchors[event.anchor]
            from_aliases += node.size
            if from_aliases > MAX_VALUES_FROM_ALIASES:
                raise ValueError(f"its aliases expand to over {MAX_VALUES_FROM_ALIASES:,} values.")
            if len(stack) - 1 + node.height > MAX_LEVELS:
                raise ValueError(TOO_DEEP)
        else:
            continue
        parent, events = stack[-1]
        parent.size += node.size
        parent.height = max(parent.height, node.height + 1)
        if events and isinstance(events[0], yaml.MappingStartEvent):
            events.append(event)


def _check_keys(events: list[Any]) -> None:
    keys = [key for key in events if isinstance(key, yaml.ScalarEvent) and key.value != "<<"]
    if (index := first_repeat(key.value for key in keys)) is not None:
        key = keys[index]
        raise ValueError(f"line {_line(key)}: {key.value!r} is given twice. Remove one.")


def _line(node_or_event: Any) -> int:
    return int(node_or_event.start_mark.line) + 1
