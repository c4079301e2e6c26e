"""Makes an incident's folder. It holds training data, so it is kept from other users and git."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pystate._common.files import FolderDraft, is_abandoned, new_folder, write_text

_IGNORE_ALL = "# pystate's incidents hold training data and weights.\n*\n"


@contextmanager
def new_private_folder(out: Path, name: str) -> Iterator[FolderDraft]:
    """Like `new_folder`. An `out` that exists may hold other files, and stays as it is."""
    rules = out / ".gitignore"
    with suppress(FileExistsError):
        out.mkdir(0o700, parents=True)
        write_text(rules, _IGNORE_ALL)
    remove_stale_drafts(out)
    with new_folder(out, name, 0o700) as draft:
        if not (rules.exists() and rules.read_bytes() == _IGNORE_ALL.encode()):
            (draft.path / rules.name).write_text(_IGNORE_ALL)
        yield draft
        for file in draft.path.iterdir():
            with suppress(OSError):  # Some file systems have no modes.
                file.chmod(0o600)


def remove_stale_drafts(out: Path) -> None:
    """Remove what a process that was killed while saving has left."""
    for draft in list(out.glob(".*-[0-9]*-rank-[0-9]*.*.tmp")):
        with suppress(OSError):
            if is_abandoned(draft):
                shutil.rmtree(draft)
