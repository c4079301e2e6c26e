"""Feeds mutated files to the parsers that pystate has of its own.

Each must give a sound result, or its usual error, and quickly. The tests make a few hundred tries.
To search for longer, set PYSTATE_FUZZ_TRIES.
"""

import json
import os
import random
import shlex
import tarfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
import safetensors.torch
import torch

from pystate.arguments._args_file import split_arguments
from pystate.debugger import DumpError
from pystate.debugger._mindspore_graph import parse_graph
from pystate.debugger._stored import index_safetensors, reading

TRIES = int(os.environ.get("PYSTATE_FUZZ_TRIES", 300))


def tries():
    for seed in range(TRIES):
        start = time.process_time()
        yield random.Random(seed)
        assert time.process_time() - start < 2, f"seed {seed} is slow"


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randrange(len(data) or 1), rng.choice([1, 1, 1, 2, 8, 100])
        options = rng.randbytes(length), b"", b"\xff" * length, data[at : at + length] * 2
        data[at : at + length] = rng.choice(options)
    return bytes(data)


def test_an_args_file_is_read_as_a_shell_would_or_refused_with_its_line():
    pieces = *"\"\"''  \n#=", "--a", "--b ", "x", "y z", "\\", "\t", "\u2014"
    for rng in tries():
        parts = rng.choices(pieces, k=rng.randint(1, 14))
        text = "".join(parts) * rng.choice([1] * 50 + [5000])
        words = ["".join(rng.choices("ab #=", k=rng.randint(0, 5))) for _ in range(3)]
        assert split_arguments(" ".join(f'"{word}"' for word in words)) == words
        try:
            words = split_arguments(text)
        except ValueError as error:
            message = str(error)
        else:
            message = "line "
            if (
                len(text) < 100
                and not set(text) & set("#\\")
                and not set("".join(words)) & set("\"'")
            ):
                assert words == shlex.split(text), text
        assert message.startswith("line "), text


def test_a_mindspore_graph_is_read_or_refused():
    with tarfile.open(Path(__file__).parent / "debugger/data/mindspore.tar.gz") as archive:
        graphs = [archive.extractfile(one).read() for one in archive if one.name.endswith(".pb")]
    for rng in tries():
        with suppress(DumpError):
            with reading(Path("graph.pb")):
                graph = parse_graph(mutated(rng, rng.choice(graphs)))
            assert all(type(vertex.name) is str for vertex in graph.vertices)


def test_a_float_of_the_wrong_size_in_a_graph_is_refused():
    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    constant = field(1, b"c") + field(2, field(5, b"abc"))
    with pytest.raises(DumpError, match=r"graph\.pb is damaged"), reading(Path("graph.pb")):
        parse_graph(field(4, field(2, b"g") + field(5, constant)))


@pytest.mark.parametrize(("shape", "data"), [([0, 2**70], b""), ([1], bytes(5))])
def test_a_safetensors_file_with_a_huge_shape_or_spare_bytes_is_refused(tmp_path, shape, data):
    header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 4 * shape[0]]}})
    (file := tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)
    with pytest.raises(DumpError, match=r"too large|do not fill it"):
        index_safetensors(file)


def test_a_safetensors_file_is_read_as_its_library_does_or_refused(tmp_path):
    tensors = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(3).half(), "c": torch.ones(0, 2)}
    data, file = safetensors.torch.save(tensors), tmp_path / "model.safetensors"
    size = int.from_bytes(data[:8], "little")
    odd = (
        None,
        True,
        -1,
        0,
        2,
        4,
        24,
        1.0,
        2**62,
        2**70,
        "2",
        "F32",
        "F4",
        [],
        [0, 24],
        [2**40] * 9,
        {},
    )
    for rng in tries():
        header = json.loads(data[8 : 8 + size])
        place = header[rng.choice("abc")]
        key = rng.choice(list(place))
        if type(place[key]) is list and rng.random() < 0.7:
            place, key = place[key], rng.randrange(len(place[key]))
        place[key] = rng.choice(odd)
        text = json.dumps(header).encode()
        edited = len(text).to_bytes(8, "little") + text + data[8 + size :]
        file.write_bytes(content := rng.choice([edited, mutated(rng, data)]))
        with suppress(DumpError):
            index = index_safetensors(file)
            ours = {name: one.whole() for name, one in index.items()}
            if b"F4" not in content:
                theirs = safetensors.torch.load(content)
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
