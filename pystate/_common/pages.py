"""Renders HTML reports from Jinja templates, escaping all inserted text."""

import math
import os
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple


class LogAxis(NamedTuple):
    """A vertical axis from 10 ** `bottom` to 10 ** `top`. A value beyond it is drawn at its end."""

    bottom: float
    top: float
    height: float

    def y_of(self, value: float) -> float:
        order = min(max(math.log10(value), self.bottom), self.top) if value else self.bottom
        return round(self.height * (self.top - order) / (self.top - self.bottom), 1)

    def ticks(self, first_order: int) -> list[tuple[str, float]]:
        stride = math.ceil((self.top - max(self.bottom, first_order - 1)) / 6)
        orders = range(first_order, math.floor(self.top) + 1, stride)
        return [(f"1e{order}", self.y_of(10.0**order)) for order in orders]


def render_page(template: Path, /, **variables: Any) -> str:
    page: str = _compiled(template).render(**variables)
    page = _without_home(page)
    return page.encode("utf-8", "replace").decode()  # A file's name may hold a lone surrogate.


def _without_home(page: str) -> str:
    """A page gets passed around, and the path of a home folder names its user."""
    from markupsafe import escape

    home = Path(os.path.expanduser("~"))
    for path in {home, home.resolve()} - {Path("/"), Path("~")}:
        page = re.sub(rf"(?<![\w<]){re.escape(escape(str(path)))}(?![\w.-])", "~", page)
    return page


@cache
def _compiled(template: Path) -> Any:
    import jinja2  # Only a report needs it.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.from_string(template.read_text("utf-8"))
