"""Renders HTML reports from Jinja templates, escaping all inserted text."""

from functools import cache
from pathlib import Path
from typing import Any


def render_page(template: Path, /, **variables: Any) -> str:
    page: str = _compiled(template).render(**variables)
    return page.encode("utf-8", "replace").decode()  # A file's name may hold a lone surrogate.


@cache
def _compiled(template: Path) -> Any:
    import jinja2  # Only a report needs it.

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template.read_text("utf-8"))
