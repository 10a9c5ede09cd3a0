"""A small line chart as one SVG, where the report's own, which need their page, cannot go."""

import html
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from rollyard.tasks.reports.charts import Axis

_WIDTH, _HEIGHT = 720, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 680, 40, 305
_COLOURS = ("#94a3b8", "#2563eb", "#ea580c", "#16a34a", "#9333ea", "#0f172a")
MOST_CURVES = len(_COLOURS)
Curves: TypeAlias = Mapping[str, Sequence[tuple[float, float]]]
"""By name."""


def line_chart(curves: Curves) -> str:
    xs, ys = zip(*(point for curve in curves.values() for point in curve), strict=True)
    steps, values = Axis.over([0, 1, *xs], parts=4), Axis.over(ys).padded()

    def across(percent: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * percent / 100, 1)

    def down(percent: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * percent / 100, 1)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for at, label in values.ticks():
        parts += [
            f'<path d="M{_LEFT} {down(at)}H{_RIGHT}" stroke="#e2e8f0"/>',
            f'<text x="{_LEFT - 8}" y="{down(at) + 4}" text-anchor="end">{label}</text>',
        ]
    parts += [
        f'<text x="{across(at)}" y="{_BOTTOM + 22}" text-anchor="middle">{label}</text>'
        for at, label in steps.ticks()
    ]
    for index, ((name, curve), colour) in enumerate(zip(curves.items(), _COLOURS, strict=False)):
        # The first point is doubled, so that a curve of one point still shows as a dot.
        doubled = [*curve[:1], *curve]
        points = " ".join(f"{across(steps.at(x))},{down(values.at(y))}" for x, y in doubled)
        parts += [
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2.5"'
            ' stroke-linecap="round" stroke-linejoin="round"/>',
            f'<text x="{_LEFT + 105 * index}" y="22" fill="{colour}">{html.escape(name)}</text>',
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}"'
        f' font-family="sans-serif" font-size="13">{"".join(parts)}</svg>'
    )
