"""Results for people to read: numbers as text, and HTML tables for a notebook."""

import html
from collections.abc import Iterable, Sequence
from datetime import datetime

_CELL = "text-align: left; vertical-align: top; white-space: pre-wrap; overflow-wrap: anywhere"


class Markup(str):
    """A cell that is HTML already. Any other text is escaped."""


def mean(value: float, interval: tuple[float, float] | None) -> str:
    return f"{value:.5g}" + (f" (95%: {interval[0]:.5g} to {interval[1]:.5g})" if interval else "")


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}"


def time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def html_facts(labelled: Iterable[tuple[str, str | None]]) -> str:
    """A row for each label and its value. A value of None is left out."""
    known = [(label, value) for label, value in labelled if value is not None]
    return _table(_cell("th", label) + _cell("td", value) for label, value in known)


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns under a header, if there is one. Without rows, the text is empty."""
    head = ["".join(_cell("th", name) for name in header)] if header else []
    body = ["".join(_cell("td", text) for text in row) for row in rows]
    return _table(head + body) if rows else ""


def _cell(tag: str, text: str) -> str:
    style = _CELL if tag == "td" else "text-align: left; white-space: nowrap"
    return (
        f'<{tag} style="{style}">{text if isinstance(text, Markup) else html.escape(text)}</{tag}>'
    )


def _table(rows: Iterable[str]) -> str:
    """The classes keep Jupyter from reading text between dollar signs as a formula."""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table class="tex2jax_ignore mathjax_ignore" style="margin-left: 0">{body}</table>'
