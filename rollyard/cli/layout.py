"""How results are laid out for people."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, TypeAlias

from rich.text import Text

View: TypeAlias = tuple[dict[str, Any], Text]
"""A result as data for `--json`, and for people."""


def mean(value: float, interval: tuple[float, float] | None) -> str:
    return f"{value:.5g}" + (f" (95%: {interval[0]:.5g} to {interval[1]:.5g})" if interval else "")


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}"


def time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def facts(labelled: Iterable[tuple[str, str | None]]) -> Text:
    known = [(label, value) for label, value in labelled if value is not None]
    width = max(len(label) for label, _ in known) + 2
    return Text("\n").join(
        Text.assemble((label.ljust(width), "bold"), value) for label, value in known
    )


def table(header: list[str], rows: list[list[str]]) -> Text:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    head, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in [header, *rows])
    return Text.assemble((head, "bold"), *(f"\n{line}" for line in lines))
