"""Config files as people save them, and ones that must be refused."""

from dataclasses import dataclass, field
from typing import Any

import pytest

from pystate import HfArgumentParser


@dataclass
class Run:
    learning_rate: float = 0.1
    name: str = "run"
    extra: dict[str, Any] = field(default_factory=dict)


CLEAN = {
    "yaml": "# a comment\nlearning_rate: 1e-4\nname: café au lait\n",
    "json": '{\n"learning_rate": 1e-4,\n"name": "café au lait"\n}\n',
    "args": '# a comment\n--learning_rate 1e-4 \\\n--name "café au lait"  # another\n',
}


@pytest.fixture
def parse(tmp_path):
    def parse(suffix, content, **options):
        path, parser = tmp_path / f"run.{suffix}", HfArgumentParser(Run)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        if suffix == "args":
            return parser.parse_args_into_dataclasses([], args_filename=path)[0]
        return getattr(parser, f"parse_{suffix}_file")(path, **options)[0]

    return parse


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("suffix", CLEAN)
def test_as_editors_save_it(parse, suffix, encoding, newline):
    content = CLEAN[suffix].replace("\n", newline).encode(encoding)
    assert parse(suffix, content) == Run(1e-4, "café au lait")
    assert parse(suffix, "".encode(encoding)) == parse(suffix, newline.encode(encoding)) == Run()


def test_yaml_anchors_merges_and_markers(parse):
    text = "---\nbase: &base {learning_rate: 2, name: a}\n<<: *base\nname: !!str 5\n---\n"
    assert parse("yaml", text, allow_extra_keys=True) == Run(2.0, "5")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        *(("--name it's", "it's"), (r"--name C:\runs\new", r"C:\runs\new"), ("--name #1", "#1")),
        *(("--name='a b'", "a b"), (r'--name "a \"b\""', 'a "b"'), ('--name ""', "")),
        *((f"--name {a}\\\n  --learning_rate 1", "a") for a in ("a", '"a"')),
        *((f"--name {path}\n--learning_rate 1", path) for path in ("C:\\", "runs\\new\\")),
        *(("--name 'a\nb'", "a\nb"), ('--name "--x 1\n--y 2"', "--x 1\n--y 2")),
        *((r'--name "say \"hi\" now"', 'say "hi" now'), ("--name 'a\n  --b 1'", "a\n  --b 1")),
        (r'--name "C:\my runs\" --learning_rate "1"', "C:\\my runs\\"),
        *(("--name #ff8800", "#ff8800"), ("--name 'it's so'", "it's so")),
        ('--name "{"a":"b"}"', '{"a":"b"}'),
        (r'--name "C:\my runs\"', "C:\\my runs\\"),
    ],
)
def test_quoting_in_args_files(parse, text, name):
    assert parse("args", text).name == name


def bomb(merge):
    def level(n):
        aliases = ", ".join([f"*a{n - 1}"] * 9)
        return f"a{n}: &a{n} " + (f"{{<<: [{aliases}]}}" if merge else f"[{aliases}]")

    return "\n".join(["a0: &a0 {k: v}", *map(level, range(1, 12))])


REFUSED = [
    ("yaml", "learning_rte: 1", "Did you mean 'learning_rate' instead of 'learning_rte'?"),
    ("yaml", "name: a\nname: b", "line 2: 'name' is given twice"),
    ("json", '{"name": "a", "name": "b"}', "'name' is given twice"),
    ("yaml", "name:a", "expected a mapping"),
    ("json", "[1]", "expected a mapping"),
    ("yaml", "extra:\n\ta: 1", "Indent with spaces"),
    ("yaml", "name: “a”", "curly quotes"),
    ("args", "--name “a b”", "line 1: “a opens a quote"),
    ("args", '\n--name "a', 'line 2: "a opens a quote'),
    ("args", '\n--name "a\n--extra "b"', 'line 2: "a opens a quote that is not closed'),
    ("args", '--name "a --extra="b"', 'line 1: "a opens a quote that is not closed'),
    ("args", "--name 'a\n--fp16 # the users' choice", "line 1: 'a opens a quote that is not"),
    ("args", "\n--layers 1 2 #comment", "line 2: #comment may be a comment or a value"),
    ("args", "--layers #comment", "line 1: #comment may be a comment or a value"),
    ("args", "--name #bad idea", "line 1: #bad may be a comment or a value"),
    ("args", '\n--name "a b "c d"', 'line 2: "a opens a quote, but the quotes in this value'),
    ("args", '--layers "a b " c d"', 'line 1: d" closes a quote that was not opened'),
    ("args", "--name 'a b 'c d 'e'", "line 1: 'a opens a quote, but the quotes in this value"),
    ("args", "--layers 1\n—fp16", "line 2: —fp16 begins with a long dash"),
    ("args", "--layers 1\\\n2", "line 1: 1\\ runs on into the next line"),
    ("yaml", "name: a\n---\nname: b", "2 documents"),
    ("yaml", "name: *.txt", "line 1"),
    ("yaml", "name: \x07", "cannot be read as YAML"),
    ("yaml", "name: !!bool maybe", "cannot be read as YAML"),
    ("json", '{\n"name": "a",\n}', "is not JSON"),
    ("yaml", "\nname: café".encode("cp1252"), "line 2 is not UTF-8"),
    ("yaml", "name: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    ("yaml", "extra: &a {k: *a}", "names no finished anchor"),
    ("yaml", bomb(merge=False), "aliases expand to over 100,000"),
    ("yaml", bomb(merge=True), "aliases expand to over 100,000"),
    ("yaml", "a: &a " + "[" * 60 + "]" * 60 + "\nb: " + "[" * 60 + "*a" + "]" * 60, "100 levels"),
    *((suffix, "[" * 1_000_000, "more than 100 levels") for suffix in ("yaml", "json")),
    *((suffix, " " * (2**24 + 1), "larger than 16 MB") for suffix in CLEAN),
]


@pytest.mark.parametrize(("suffix", "content", "cause"), REFUSED, ids=[row[2] for row in REFUSED])
def test_a_refusal_names_the_file_and_the_cause(parse, suffix, content, cause):
    with pytest.raises(ValueError, match=rf"run\.{suffix}: ") as caught:
        parse(suffix, content)
    assert cause in str(caught.value)


@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_exactly_100_levels_are_allowed(parse, suffix):
    def nested(levels):
        return '{"extra": {"k": ' + "[" * (levels - 2) + "]" * (levels - 2) + "}}"

    assert str(parse(suffix, nested(100)).extra).count("[") == 98
    with pytest.raises(ValueError, match="100 levels"):
        parse(suffix, nested(101))


def test_errors_in_an_args_file_name_it(parse, capsys):
    with pytest.raises(ValueError, match=r"Did you mean '--name'.*run\.args"):
        parse("args", "--nmae a")
    with pytest.raises(SystemExit):
        parse("args", "--learning_rate fast")
    assert "invalid float value: 'fast' (see " in capsys.readouterr().err
