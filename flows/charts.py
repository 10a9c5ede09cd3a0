"""A small line chart as SVG."""

import html
from collections.abc import Mapping, Sequence
from typing import TypeAlias

_WIDTH, _HEIGHT = 720, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 680, 40, 305
_COLOURS = ("#94a3b8", "#2563eb", "#ea580c", "#16a34a", "#9333ea", "#0f172a")
MOST_CURVES = len(_COLOURS)
Curves: TypeAlias = Mapping[str, Sequence[tuple[float, float]]]
"""By name."""


def line_chart(curves: Curves) -> str:
    xs, ys = zip(*(point for curve in curves.values() for point in curve), strict=True)
    end, low = float(max(xs)) or 1, float(min(ys))
    span = (float(max(ys)) - low) or 1

    def across(x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * x / end, 1)

    def down(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (y - low) / span, 1)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for quarter in range(5):
        x, y = end * quarter / 4, low + span * quarter / 4
        parts += [
            f'<path d="M{_LEFT} {down(y)}H{_RIGHT}" stroke="#e2e8f0"/>',
            f'<text x="{_LEFT - 8}" y="{down(y) + 4}" text-anchor="end">{y:.4g}</text>',
            f'<text x="{across(x)}" y="{_BOTTOM + 22}" text-anchor="middle">{x:,.0f}</text>',
        ]
    for index, ((name, curve), colour) in enumerate(zip(curves.items(), _COLOURS, strict=False)):
        # The first point is doubled, so that a curve of one point still shows as a dot.
        points = " ".join(f"{across(x)},{down(y)}" for x, y in [*curve[:1], *curve])
        parts += [
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2.5"'
            ' stroke-linecap="round" stroke-linejoin="round"/>',
            f'<text x="{_LEFT + 105 * index}" y="22" fill="{colour}">{html.escape(name)}</text>',
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}"'
        f' font-family="sans-serif" font-size="13">{"".join(parts)}</svg>'
    )
