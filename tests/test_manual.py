"""The README and docs/: examples print what is shown, links lead somewhere, and names exist.

The blocks of a page run in order, in an empty folder:

- A python block that begins with `# name.py` is saved as that file.
- In a console block, each `$ command` runs, and must print the lines below it. A script starts from
  an empty namespace, and runs on two ranks if the command is torchrun.
- Any other python block is appended to the page's first script, and runs in its namespace.
  It must print the text block that follows it, or nothing if none follows.
- An sh block only illustrates a command, and does not run.
"""

import io
import logging
import re
import runpy
import shlex
import sys
import warnings
from collections import defaultdict
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import pytest

import pystate
from pystate.cli import main
from tests.helpers import ROOT, run

PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
# Rounding differs between machines, so these numbers need only be close. All others must be equal.
MEASURED = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?e[+-]\d+|\d+\.\d+|\d+(?=%| eps| [+-]inf))")
pytestmark = pytest.mark.usefixtures("no_state")


class Block(NamedTuple):
    language: str
    text: str


def blocks(name):
    return [Block(*one) for one in FENCE.findall(PAGES[name].read_text())]


def assert_same_output(printed, shown):
    def words_and_numbers(text):
        text = text.replace(f"{Path.cwd()}/", "").replace(f"{ROOT}/", "")
        text = re.sub(r"(?<=Traceback \(most recent call last\):\n)(  .*\n)+", "...\n", text)
        text = re.sub(r"magnitudes [\d.e+-]+ to", "magnitudes up to", text)
        text = re.sub(r"\b\d\d:\d\d\b", "(elapsed)", text)
        text = " ".join(text.split())  # A page may wrap a long line.
        return MEASURED.sub("#", text), [float(one) for one in MEASURED.findall(text)]

    (words, numbers), (shown_words, shown_numbers) = map(words_and_numbers, (printed, shown))
    assert words == shown_words, f"The example now prints:\n{printed}"
    assert numbers == pytest.approx(shown_numbers, rel=0.1), f"The example now prints:\n{printed}"


def assert_is_excerpt(printed, shown):
    """A line "..." stands for any lines. What a trained model measures differs between machines."""

    def words(text):
        text = text.replace(f"{Path.cwd()}/", "").replace(f"{ROOT}/", "")
        return MEASURED.sub("#", " ".join(text.split()))

    pattern = ".*".join(re.escape(words(part)) for part in shown.split("...\n"))
    assert re.search(pattern, words(printed)), f"The example now prints:\n{printed}"


@contextmanager
def terminal():
    """Collects what a terminal would show, except libraries' logs and each warning's location."""
    shown = io.StringIO()
    with redirect_stdout(shown), redirect_stderr(shown), warnings.catch_warnings():
        warnings.simplefilter("default", RuntimeWarning)
        warnings.showwarning = lambda text, kind, *_: print(f"{kind.__name__}: {text}")
        logging.disable(logging.WARNING)
        try:
            yield shown
        finally:
            logging.disable(logging.NOTSET)


def execute(code, file, names):
    """Runs the code in `names`, and returns what it printed."""
    with terminal() as shown:
        exec(compile(code, file, "exec"), names)
    return shown.getvalue()


class Reader:
    """Does what a page says, in the working directory, and checks what is printed."""

    def __init__(self, group):
        self.names = None
        """The variables of the first script, unless it ran on ranks."""
        self.exit_statuses = []
        """Of the pystate commands."""
        self._group = group
        self._first_script = None

    def follow(self, name):
        found = blocks(name)
        for block, following in zip(found, [*found[1:], None], strict=True):
            if block.language == "console":
                for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text, re.M):
                    check = assert_is_excerpt if "audit" in command else assert_same_output
                    check(self.run_command(command), shown)
            elif block.language == "python":
                shown = following.text if following and following.language == "text" else ""
                assert_same_output(self.run_block(block.text), shown)
        return self

    def run_block(self, code):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
            self._first_script = self._first_script or Path(file[1]).absolute()
            return ""
        script = self._first_script
        earlier = script.read_text() + "\n"
        script.write_text(earlier + code)
        code = "\n" * earlier.count("\n") + code  # This keeps the line numbers right.
        if self.names is None:
            return self.on_ranks(code, script.name)
        return execute(code, str(script), self.names)

    def run_command(self, command):
        match shlex.split(command):
            case ["python", script]:
                names = {"__name__": "__main__"}
                self.names = self.names or names
                return execute(Path(script).read_text(), str(Path(script).absolute()), names)
            case ["torchrun", "--nproc-per-node", "2", script]:
                return self.on_ranks(Path(script).read_text(), script, is_new_script=True)
            case ["pystate", "run" | "audit" as name, *words]:  # These patch torch for good.
                result = run(sys.executable, "-m", "pystate", name, *words, cwd=".", check=False)
                self.exit_statuses.append(result.returncode)
                return result.stdout + result.stderr
            case ["pystate", *words]:
                with terminal() as shown:
                    self.exit_statuses.append(main(words))
                return shown.getvalue()
        raise AssertionError(f"This test cannot run `{command}`.")

    def on_ranks(self, code, file, is_new_script=False):
        """What rank 0 printed, followed by what rank 1 printed."""
        folder = Path.cwd()

        def on_a_rank():
            from tests.test_manual import execute_on_this_rank

            return execute_on_this_rank(code, str(folder / file), folder, is_new_script)

        return "".join(self._group(2).run(on_a_rank, seconds=200))


_names_on_this_rank = {}


def execute_on_this_rank(code, file, folder, is_new_script):
    if is_new_script:
        _names_on_this_rank.clear()
        _names_on_this_rank["__name__"] = "__main__"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return execute(code, file, _names_on_this_rank)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def reader(group):
    return Reader(group)


def test_readme(monkeypatch):
    (change,) = [one.text for one in blocks("README.md") if one.language == "python"]
    (shown,) = [one.text for one in blocks("README.md") if one.language == "text"]
    assert change.strip() in (ROOT / "examples" / "overflow.py").read_text().splitlines()
    watch, watches = pystate.watch, ExitStack()  # The example never closes its watch.
    monkeypatch.setattr(pystate, "watch", lambda *args: watches.enter_context(watch(*args)))
    with pytest.raises(pystate.NonFiniteError) as raised, watches:
        runpy.run_path(str(ROOT / "examples" / "overflow.py"))
    assert_same_output(f"pystate.NonFiniteError: {raised.value}", shown)


def test_the_readmes_audit():
    (block,) = [one.text for one in blocks("README.md") if one.language == "console"]
    command, _, shown = block.partition("\n")
    *words, script = command.split()[1:]
    printed = run(sys.executable, "-m", *words, ROOT / script, cwd=".", check=False).stdout
    assert_is_excerpt(printed, shown)


def test_watch(reader):
    pytest.importorskip("transformers")
    names = reader.follow("watch.md").names
    assert (names["incident"].step, names["incident"].rows) == (7, [1])
    assert all(one.isfinite().all() for one in names["model"].parameters())


def test_watch_lets_the_example_finish_without_its_bad_label():
    script = blocks("watch.md")[0].text
    names = {}
    assert execute(script.replace("prices[29] = 0", ""), "train.py", names) == ""
    assert names["w"].step == 12


def test_alerts(reader):
    assert [one.kind for one in reader.follow("alerts.md").names["w"].alerts] == ["spike"]


def test_audit(reader):
    assert reader.follow("audit.md").exit_statuses == [1]


def test_run(reader):
    assert reader.follow("run.md").exit_statuses == [1]


def test_failures(tmp_path):
    _, script, console = blocks("failures.md")
    (tmp_path / "train.py").write_text(script.text)
    ended = run(sys.executable, "-m", "pystate", "run", "train.py", cwd=tmp_path, check=False)
    assert_is_excerpt(ended.stderr.replace(f"{tmp_path}/", ""), console.text.partition("\n")[2])


def test_stacks(reader):
    reader.follow("stacks.md")
    assert [one.name for one in Path("incidents").glob("step*")] == ["step-000003-rank-1"]


def test_compare(reader):
    assert reader.follow("compare.md").exit_statuses == [1]
    assert Path("comparison.html").is_file()


def test_gathering(reader):
    assert reader.follow("gathering.md").names["padded"].shape == (16, 50)


def test_trainer(reader):
    assert len(reader.follow("trainer.md").names["history"]) == 3


def test_debugger(reader):
    assert reader.follow("debugger.md").exit_statuses == [1]


def test_planner(reader):
    reader.follow("planner.md")
    assert pystate.parallel.Plan.load("plan.json").parameter_cuts["0.weight"] == (2, 1)
    reader.on_ranks("torch.testing.assert_close(loaded(batch), plain(batch))", "check.py")


def test_scan(reader):
    assert reader.follow("scan.md").exit_statuses == [1]
    weights = reader.names["model"].parameters()
    expected = [one.abs().max().item() for one in weights]
    assert reader.names["largest"] == pytest.approx(expected, rel=0, abs=0, nan_ok=True)


def test_from_transformers(reader):
    trainer_module = pytest.importorskip("transformers.trainer")
    original = trainer_module.EvalLoopContainer
    assert len(reader.follow("from-transformers.md").names["output"].predictions) == 21
    assert trainer_module.EvalLoopContainer is original


def test_from_accelerate(reader):
    reader.follow("from-accelerate.md")
    reader.on_ranks("assert answers == ['A', 'B', 'C']", "check.py")


def test_each_page_with_code_has_a_test_here():
    with_code = [
        page.stem.lower().replace("-", "_")
        for name, page in PAGES.items()
        if any(one.language in ("python", "console") for one in blocks(name))
    ]
    assert len(with_code) > 12
    assert [name for name in with_code if f"test_{name}" not in globals()] == []


@pytest.mark.parametrize(
    "printed", ["Step 8: 0.5 in fc", "Step 7: 0.7 in fc", "Step 7: 0.5 in head", ""]
)
def test_output_may_differ_from_the_page_only_by_rounding(printed):
    assert_same_output("Step 7: 0.501\n  in fc", "Step 7: 0.5 in fc")
    with pytest.raises(AssertionError, match="now prints"):
        assert_same_output(printed, "Step 7: 0.5 in fc")


def anchors_of(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}


def test_the_links_lead_somewhere():
    links = [
        (page.name, page.parent / file if file else page, anchor)
        for page in PAGES.values()
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    ]
    assert len(links) > 20
    assert [link for link in links if not link[1].exists()] == []
    assert [link for link in links if link[2] and link[2] not in anchors_of(link[1])] == []


def test_the_readme_links_every_page():
    readme = PAGES["README.md"].read_text()
    assert [one.name for one in ROOT.glob("docs/*.md") if f"(docs/{one.name})" not in readme] == []


def rows_of_names():
    rows = re.findall(r"\| (.*) \| `(pystate[.\w]*)` \| (.*) \|", PAGES["names.md"].read_text())
    return [(theirs, ours, re.findall(r"\w+", names)) for theirs, ours, names in rows]


def test_the_table_of_names_lists_exactly_what_is_public():
    listed = defaultdict(set)
    for _, module, names in rows_of_names():
        listed[module].update(names)
    packages = [name for name in pystate._PACKAGES if name not in pystate._EXPORTS]
    packages += ["integrations.transformers", "integrations.lightning"]
    modules = [pystate, *(import_module(f"pystate.{name}") for name in packages)]
    assert listed == {module.__name__: set(module.__all__) for module in modules}


def test_the_originals_are_where_the_table_says():
    originals = [
        (found[1], name)
        for theirs, _, names in rows_of_names()
        if (found := re.fullmatch(r"`((accelerate|transformers)[.\w]*)`", theirs))
        for name in names
    ]
    assert len(originals) > 30
    assert [one for one in originals if not hasattr(import_module(one[0]), one[1])] == []
