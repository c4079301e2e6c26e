"""Enough of the protobuf wire format to read MindSpore's graphs."""

from collections import defaultdict
from typing import Any


class ProtobufMessage:
    """Fields by number. A varint is an int, and everything else bytes."""

    def __init__(self, data: bytes = b"") -> None:
        self._fields: dict[int, list[Any]] = defaultdict(list)
        at = 0
        while at < len(data):
            key, at = _varint(data, at)
            if key & 7 == 0:
                value, at = _varint(data, at)
                self._fields[key >> 3].append(value)
                continue
            size, at = _varint(data, at) if key & 7 == 2 else ({1: 8, 5: 4}[key & 7], at)
            if at + size > len(data):
                raise ValueError("it has been cut short")
            self._fields[key >> 3].append(data[at : at + size])
            at += size

    def get(self, number: int, default: Any = None) -> Any:
        return self._fields[number][-1] if number in self._fields else default

    def text(self, number: int) -> str:
        return str(self.get(number, b""), "utf-8", "replace")

    def integer(self, number: int) -> int:
        value: int = self.get(number, 0)
        return value - (value >> 63 << 64)

    def child(self, number: int) -> "ProtobufMessage":
        return ProtobufMessage(self.get(number, b""))

    def children(self, number: int) -> list["ProtobufMessage"]:
        return [ProtobufMessage(data) for data in self._fields.get(number, ())]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << (7 * index)
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("a number never ends")
