"""Draws a plan as SVG: a column for each device, with time running down."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, SubElement, tostring

if TYPE_CHECKING:
    from fnmesh.plans import Plan, PlannedNode

_COLUMN, _BOX, _LINE, _GAP, _TOP = 300, 230, 16, 34, 44
# A box lists this many nodes, or else counts its commonest ops, so that a large model stays readable.
_MAX_LINES = 8
_MAX_CHARACTERS = 34
_FILLS = ("#dbeafe", "#dcfce7", "#fef3c7", "#fce7f3", "#ede9fe", "#cffafe")


@dataclass
class _Box:
    """The nodes of one device between two crossings."""

    nodes: list["PlannedNode"] = field(default_factory=list)
    top: int = 0

    def lines(self) -> list[str]:
        if len(self.nodes) <= _MAX_LINES:
            return [f"{node.op} {node.name}" for node in self.nodes]
        common = Counter(node.op for node in self.nodes).most_common(_MAX_LINES - 1)
        return [f"{len(self.nodes)} nodes", *(f"{count:5} {op}" for op, count in common)]

    @property
    def bottom(self) -> int:
        return self.top + _LINE * len(self.lines()) + 12


def draw(plan: "Plan", headings: dict[str, str]) -> str:
    """`headings` gives the title of each device's column."""
    boxes, edges = _arrange(plan)
    left = {device: 20 + _COLUMN * column for column, device in enumerate(headings)}
    height = max((box.bottom for box in boxes.values()), default=_TOP) + 20
    svg = Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace", "font-size": "11"}
    )
    _set(svg, width=_COLUMN * len(left), height=height)
    _add(svg, "rect", width="100%", height="100%", fill="white")
    marker = _add(
        svg,
        "marker",
        id="head",
        viewBox="0 0 8 8",
        refX=8,
        refY=4,
        markerWidth=7,
        markerHeight=7,
        orient="auto",
    )
    _add(marker, "path", d="M0 0L8 4L0 8z", fill="#475569")
    for device, x in left.items():
        _text(svg, x, 24, headings[device], font_weight="bold", font_size=13)
    for (source, target), count in edges.items():
        start, end = (
            (left[source[0]] + _BOX // 2, boxes[source].bottom),
            (left[target[0]] + _BOX // 2, boxes[target].top),
        )
        _add(
            svg,
            "line",
            x1=start[0],
            y1=start[1],
            x2=end[0],
            y2=end[1],
            stroke="#475569",
            marker_end="url(#head)",
        )
        if source[0] != target[0]:
            label = f"{count} tensor{'s' * (count > 1)}"
            _text(
                svg,
                (2 * start[0] + end[0]) // 3,
                (2 * start[1] + end[1]) // 3 + 4,
                label,
                text_anchor="middle",
                stroke="white",
                stroke_width=4,
                paint_order="stroke",
            )
    for (device, _), box in boxes.items():
        fill = _FILLS[list(left).index(device) % len(_FILLS)]
        _add(
            svg,
            "rect",
            x=left[device],
            y=box.top,
            width=_BOX,
            height=box.bottom - box.top,
            rx=6,
            fill=fill,
            stroke="#64748b",
        )
        for row, line in enumerate(box.lines(), 1):
            _text(svg, left[device] + 8, box.top + _LINE * row + 2, line, style="white-space:pre")
    return tostring(svg, "unicode")


def _arrange(
    plan: "Plan",
) -> tuple[dict[tuple[str, int], _Box], Counter[tuple[tuple[str, int], tuple[str, int]]]]:
    """Boxes by device and number of crossings before them, and how many tensors go between each two."""
    places: dict[str, tuple[str, int]] = {}
    boxes: dict[tuple[str, int], _Box] = {}
    links = set()
    for node in plan.nodes:
        if node.op != "Const" and node.device:
            sources = {name: places[name] for name in node.inputs if name in places}
            level = max((level + (device != node.device) for device, level in sources.values()), default=0)
            place = places[node.name] = (node.device, level)
            boxes.setdefault(place, _Box()).nodes.append(node)
            links |= {(name, source, place) for name, source in sources.items() if source != place}
    top = _TOP
    for level in sorted({level for _, level in boxes}):
        row = [box for (_, own), box in boxes.items() if own == level]
        for box in row:
            box.top = top
        top = max(box.bottom for box in row) + _GAP
    return boxes, Counter((source, target) for _, source, target in sorted(links))


def _set(element: Element, **attributes: object) -> None:
    element.attrib.update((name.replace("_", "-"), str(value)) for name, value in attributes.items())


def _add(parent: Element, tag: str, **attributes: object) -> Element:
    child = SubElement(parent, tag)
    _set(child, **attributes)
    return child


def _text(parent: Element, x: int, y: int, text: str, **attributes: object) -> None:
    shown = "".join(character if character.isprintable() else "?" for character in text)
    _add(parent, "text", x=x, y=y, **attributes).text = (
        shown if len(shown) <= _MAX_CHARACTERS else shown[: _MAX_CHARACTERS - 1] + "…"
    )
