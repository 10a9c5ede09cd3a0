"""Draws line charts as SVG: for the report's page, and as images for Prefect's UI.

Positions are in percent of the plot area, so a chart fits any width while its text keeps its size.
The colours are those of a light page. The page's `style.css` overrides them by class.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias
from xml.etree.ElementTree import Element, SubElement, tostring

from rollyard.tasks.reports.formatting import shortened

COLOURS = ("#3572e8", "#e06c1b", "#169c6b", "#a45ad6", "#dc4677", "#1499b5", "#a38a12", "#96684d")
"""A chart has at most as many lines as there are colours."""
GREY = "#7d8898"
_TEXT_COLOUR, _GRID_COLOUR = "#5d6879", "#e3e7ed"
Curve: TypeAlias = Sequence[tuple[float, float]]
"""Steps, each with a value."""


@dataclass(frozen=True)
class Axis:
    """Maps values to percent of a chart's width or height."""

    low: float
    high: float
    pitch: float
    """The distance between ticks."""

    @classmethod
    def over(cls, values: Iterable[float | None], parts: int = 5) -> Self:
        known = [value for value in values if value is not None and math.isfinite(value)] or [0]
        low, high = min(known), max(known)
        if math.isclose(low, high, abs_tol=1e-300):
            low, high = low - (abs(low) / 10 or 1), high + (abs(low) / 10 or 1)
        rough = high / parts - low / parts
        unit = 10.0 ** math.floor(math.log10(rough))
        return cls(low, high, next(n * unit for n in (1, 2, 2.5, 5, 10) if n * unit >= rough * 0.8))

    def padded(self) -> Self:
        margin = (self.high - self.low) / 25
        return type(self)(self.low - margin, self.high + margin, self.pitch)

    def at(self, value: float) -> float:
        """The value's position. A value beyond the axis, such as `inf`, is drawn at its end."""
        return round(100 * min(1, max(0, (value - self.low) / (self.high - self.low))), 2)

    def ticks(self) -> list[tuple[float, str]]:
        first, last = math.ceil(self.low / self.pitch), math.floor(self.high / self.pitch)
        return [(self.at(n * self.pitch), _tick(n * self.pitch)) for n in range(first, last + 1)]


class Marker(NamedTuple):
    step: float
    value: float
    tooltip: str = ""
    has_ring: bool = False


class Line(NamedTuple):
    label: str
    colour: int
    """An index into `COLOURS`. Beyond them, the line is grey."""
    solid: Curve
    dashed: Curve = ()
    band: Curve = ()
    """The outline of the shaded area."""
    thin: Sequence[Curve] = ()
    dots: Sequence[Marker] = ()
    crosses: Sequence[Marker] = ()


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    lines: Sequence[Line]
    """A later line is drawn over an earlier one."""
    baseline: float | None = None
    """The score of random play."""

    def svg(self) -> str:
        """The chart for an HTML page, which gives it its size and a margin for the labels."""
        return tostring(self._plot_area(), encoding="unicode")

    def image(self) -> str:
        """The chart as an SVG file, with a legend."""
        image = Element("svg", xmlns="http://www.w3.org/2000/svg", width="720")
        image.attrib |= {"height": str(325 + 20 * len(self.lines)), "font-family": "sans-serif"}
        _add(image, "rect", width="100%", height="100%", fill="white")
        legend = _add(image, "g", class_="legend", font_size=13)
        for row, line in enumerate(sorted(self.lines, key=lambda line: line.colour)):
            entry = _add(legend, "g", fill=_colour(line))
            _add(entry, "rect", x=70, y=324 + 20 * row, width=18, height=3)
            _add(entry, "text", shortened(line.label, 90), x=96, y=330 + 20 * row)
        frame = _add(image, "svg", x=70, y=20, width=610, height=265, overflow="visible")
        frame.append(self._plot_area())
        return tostring(image, encoding="unicode")

    def _plot_area(self) -> Element:
        area = Element("svg", overflow="visible")
        axes = _add(area, "g", class_="axes", fill=_TEXT_COLOUR, font_size=11.5)
        for at, text in self.y.ticks():
            y = _from_top(at)
            _add_rule(axes, y, class_="grid", stroke=_GRID_COLOUR)
            _add(axes, "text", text, class_="y", y=y, dx=-8, dy=4, text_anchor="end")
        for at, text in self.x.ticks():
            _add(axes, "text", text, class_="x", x=f"{at}%", y="100%", dy=19, text_anchor="middle")
        _add_rule(axes, "100%", stroke=_TEXT_COLOUR)
        if self.baseline is not None:
            y = _from_top(self.y.at(self.baseline))
            _add_rule(axes, y, class_="random", stroke=_TEXT_COLOUR, stroke_dasharray="3 2")
            _add(axes, "text", "random play", x="100%", y=y, dy=-5, text_anchor="end")
        for line in self.lines:
            group = _add(area, "g", class_=f"line c{line.colour}", fill=_colour(line))
            _add(group, "title", line.label)
            self._add_curves(group, line)
            self._add_markers(group, line)
        return area

    def _add_curves(self, group: Element, line: Line) -> None:
        def points(curve: Curve) -> str:
            return " ".join(f"{self.x.at(x):g},{100 - self.y.at(y):.4g}" for x, y in curve)

        # Points cannot be given in percent, so they lie in a square that is stretched to fit.
        square = _add(group, "svg", viewBox="0 0 100 100", preserveAspectRatio="none")
        square.attrib |= {"overflow": "visible", "stroke-linejoin": "round"}
        if line.band:
            _add(square, "polygon", points=points(line.band), opacity=0.13)
        styles: list[tuple[Curve, Mapping[str, object]]] = [
            *((curve, {"opacity": 0.45}) for curve in line.thin),
            (line.solid, {"stroke_width": 2}),
            (line.dashed, {"stroke_width": 2, "stroke_dasharray": "5 4"}),
        ]
        pen = {"fill": "none", "stroke": _colour(line), "vector_effect": "non-scaling-stroke"}
        for curve, style in styles:
            if curve:
                _add(square, "polyline", points=points(curve), **pen, **style)

    def _add_markers(self, group: Element, line: Line) -> None:
        for dot in line.dots:
            x, y = f"{self.x.at(dot.step)}%", _from_top(self.y.at(dot.value))
            _add(_add(group, "circle", cx=x, cy=y, r=3), "title", dot.tooltip)
            if dot.has_ring:
                ring = {"fill": "none", "stroke": _colour(line), "stroke_width": 2}
                _add(group, "circle", class_="ring", cx=x, cy=y, r=7, **ring)
        for cross in line.crosses:
            x, y = f"{self.x.at(cross.step)}%", _from_top(self.y.at(cross.value))
            origin = _add(group, "svg", x=x, y=y, overflow="visible", stroke=_colour(line))
            path = _add(origin, "path", class_="cross", d="M-5-5 5 5M-5 5 5-5", stroke_width=2.5)
            _add(path, "title", cross.tooltip)


def line_chart(curves: Mapping[str, Curve]) -> Chart:
    """A plain line for each of the first curves, by its name. A single point shows as a dot."""
    points = [point for curve in curves.values() for point in curve]
    lines = [
        Line(name, colour, curve, dots=[Marker(*curve[0])] if len(curve) == 1 else [])
        for colour, (name, curve) in enumerate(curves.items())
    ]
    x = Axis.over([0, 1, *(step for step, _ in points)], parts=4)
    return Chart(x, Axis.over(value for _, value in points).padded(), lines[: len(COLOURS)])


def _add(parent: Element, tag: str, text: str = "", /, **attributes: object) -> Element:
    """Adds a child. `class_` stands for `class`, and `font_size` for `font-size`."""
    named = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    child = SubElement(parent, tag, named)
    child.text = "".join(c if c.isprintable() else " " for c in text)  # XML cannot hold the others
    return child


def _add_rule(parent: Element, y: str, **attributes: object) -> None:
    _add(parent, "line", x2="100%", y1=y, y2=y, shape_rendering="crispEdges", **attributes)


def _from_top(percent: float) -> str:
    return f"{100 - percent:.4g}%"


def _colour(line: Line) -> str:
    return COLOURS[line.colour] if line.colour < len(COLOURS) else GREY


def _tick(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size and (size > 1e3 or value % 100 == 0):
            return f"{value / size:g}{letter}"
    return f"{value:g}"
