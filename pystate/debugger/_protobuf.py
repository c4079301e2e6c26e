"""Parses enough of the protobuf wire format to read MindSpore's graphs."""

from collections import defaultdict
from typing import Any

_VARINT, _LENGTH_DELIMITED = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}  # in bytes, for the other wire types


class ProtobufMessage:
    """A message's fields by number. A varint is parsed as an int, and all else stays bytes."""

    def __init__(self, data: bytes = b"") -> None:
        self._fields: dict[int, list[Any]] = defaultdict(list)
        offset = 0
        while offset < len(data):
            key, offset = _varint(data, offset)
            number, wire_type = key >> 3, key & 7
            if wire_type == _VARINT:
                value, offset = _varint(data, offset)
                self._fields[number].append(value)
                continue
            if wire_type == _LENGTH_DELIMITED:
                size, offset = _varint(data, offset)
            else:
                size = _FIXED_SIZES[wire_type]
            if offset + size > len(data):
                raise ValueError("it has been cut short")
            self._fields[number].append(data[offset : offset + size])
            offset += size

    def get(self, number: int, default: Any = None) -> Any:
        return self._fields[number][-1] if number in self._fields else default

    def text(self, number: int) -> str:
        return str(self.get(number, b""), "utf-8", "replace")

    def integer(self, number: int) -> int:
        """The field as a signed 64-bit integer."""
        value: int = self.get(number, 0)
        return value - (value >> 63 << 64)

    def child(self, number: int) -> "ProtobufMessage":
        return ProtobufMessage(self.get(number, b""))

    def children(self, number: int) -> list["ProtobufMessage"]:
        return [ProtobufMessage(data) for data in self._fields.get(number, ())]


def _varint(data: bytes, offset: int) -> tuple[int, int]:
    """The varint at `offset`, and the offset after it."""
    value = 0
    for index in range(10):
        value |= (data[offset + index] & 0x7F) << (7 * index)
        if data[offset + index] < 0x80:
            return value, offset + index + 1
    raise ValueError("a number never ends")
