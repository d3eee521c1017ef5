"""Draws a plan as SVG. It has no styles, scripts or links, so any page can show it."""

import math
import unicodedata
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from fnmesh_graph.pictures.labels import counted, short_device, total_size
from fnmesh_graph.pictures.layout import BOX_HEIGHT, BOX_WIDTH, MARGIN, Box, Layout, Route
from fnmesh_graph.pictures.overview import Edge, Group, Overview
from fnmesh_protos.v1 import mesh_pb2

_FONT = "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
_SIZE, _SMALL = 12, 10
_EM = 0.61  # the width of a character, as a share of the font's size
_INK, _MUTED, _LOCAL, _TRANSFER = "#0f172a", "#526075", "#8794a8", "#c2410c"
# A lane's background, and its boxes' border.
_COLOURS = (
    ("#eff6ff", "#3b82f6"),
    ("#f0fdf4", "#16a34a"),
    ("#f5f3ff", "#8b5cf6"),
    ("#fefce8", "#ca8a04"),
    ("#ecfeff", "#0891b2"),
    ("#fdf2f8", "#db2777"),
)
_TOP, _MIN_WIDTH, _BEND, _HEAD, _INSET = 58, 420, 6, 7, 10
_TIP_LINES, _TIP_COLUMNS = 8, 160


def draw(plan: mesh_pb2.Plan) -> str:
    overview = Overview(plan)
    layout = Layout(overview, _TOP, _label_width)
    notes = _notes(overview, layout)
    width, height = max(layout.right + MARGIN, _MIN_WIDTH), layout.bottom + 15 * len(notes) + MARGIN
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    _set(svg, width=width, height=height, viewBox=f"0 0 {width} {height}", font_family=_FONT, fill=_INK)
    _add(svg, "rect", width=width, height=height, fill="white")
    room = width - 2 * MARGIN
    _text(svg, MARGIN, 26, f"Plan of {plan.function or 'a call'}", room, 14, font_weight="bold")
    _text(svg, MARGIN, 44, _summary(overview, plan), room, _SMALL, fill=_MUTED)
    colours = {device: _COLOURS[i % len(_COLOURS)] for i, device in enumerate(layout.lanes)}
    for device, (left, right) in layout.lanes.items():
        lane = {"x": left, "y": _TOP, "width": right - left, "height": layout.bottom - _TOP}
        _add(svg, "rect", **lane, rx=10, fill=colours[device][0])
        heading = short_device(device) if device else "across devices"
        _text(
            svg, (left + right) // 2, _TOP + 24, heading, BOX_WIDTH, font_weight="bold", text_anchor="middle"
        )
    for route in sorted(layout.routes, key=lambda route: route.edge.is_transfer):
        _arrow(svg, route)
    for route in layout.routes:
        _label(svg, route)
    for box in layout.boxes:
        _box(svg, box, colours[box.group.device][1])
    for line, note in enumerate(notes, 1):
        _text(svg, MARGIN, layout.bottom + 15 * line + 2, note, room, _SMALL, fill=_MUTED)
    return tostring(svg, "unicode")


def _summary(overview: Overview, plan: mesh_pb2.Plan) -> str:
    size = total_size([transfer.bytes for transfer in plan.transfers])
    nodes, devices = counted(len(overview.nodes), "node"), counted(sum(map(bool, overview.devices)), "device")
    return f"{nodes} on {devices}, {counted(len(plan.transfers), 'transfer')}{size and f' of {size}'}"


def _notes(overview: Overview, layout: Layout) -> list[str]:
    notes = []
    if undrawn := len(overview.nodes) - sum(len(box.group.nodes) for box in layout.boxes):
        notes.append(f"The last {counted(undrawn, 'node')} did not fit.")
    elif len(layout.routes) < len(overview.edges):
        notes.append("Within a device, edges that others imply are left out.")
    if not all(route.edge.tensors for route in layout.routes):
        notes.append("Dashed lines lead into a body, whose bytes are for one run.")
    if overview.scope:
        notes.append(f"Names are within {overview.scope}")
    return notes


def _box(svg: Element, box: Box, colour: str) -> None:
    group, drawn = box.group, _add(svg, "g")
    if len(group.nodes) == 1:
        heading, detail = group.nodes[0].op, group.name
        _tooltip(drawn, [f"{heading} {group.nodes[0].name}"])
    else:
        heading, detail = group.name, _contents(group)
        _tooltip(drawn, [heading, *(f"{count} {op}" for op, count in group.main_ops()[:_TIP_LINES])])
    frame = {"x": box.left, "y": box.top, "width": BOX_WIDTH, "height": BOX_HEIGHT}
    _add(drawn, "rect", **frame, rx=7, fill="white", stroke=colour)
    room = BOX_WIDTH - 2 * _INSET
    _text(drawn, box.left + _INSET, box.top + 18, heading, room, font_weight="bold")
    _text(drawn, box.left + _INSET, box.top + 33, detail, room, _SMALL)
    _text(drawn, box.left + _INSET, box.top + 46, group.main_reason(), room, _SMALL, fill=_MUTED)


def _contents(group: Group) -> str:
    """Returns the count of nodes, and as many of the ops as fit."""
    text, columns = counted(len(group.nodes), "node"), (BOX_WIDTH - 2 * _INSET) / (_SMALL * _EM)
    for position, (op, _) in enumerate(group.main_ops()):
        if len(longer := f"{text}{', ' if position else ': '}{op}") > columns and position:
            break
        text = longer
    return text


def _arrow(svg: Element, route: Route) -> None:
    edge, (*points, (x, y)) = route.edge, route.points
    colour, drawn = _TRANSFER if edge.is_transfer else _LOCAL, _add(svg, "g")
    largest = sorted(edge.tensors.items(), key=lambda item: -item[1])[:_TIP_LINES]
    _tooltip(drawn, [f"{name}:{output} {total_size([size])}" for (name, output), size in largest])
    # A transfer thickens with its bytes: each step is about thirty times as many.
    known = sum(size for size in edge.sizes if size > 0)
    thickness = round(min(1 + known.bit_length() / 15, 3), 1) if edge.is_transfer else 1
    path = _rounded([*points, (x, y - _HEAD)])
    dashes = "none" if edge.tensors else "3 3"
    _add(drawn, "path", d=path, fill="none", stroke=colour, stroke_width=thickness, stroke_dasharray=dashes)
    _add(drawn, "path", d=f"M{x} {y}l-4 -{_HEAD + 1}h8z", fill=colour)


def _rounded(points: Sequence[tuple[int, int]]) -> str:
    def towards(corner: tuple[int, int], other: tuple[int, int]) -> str:
        share = min(_BEND / (math.dist(corner, other) or 1), 0.5)
        return " ".join(f"{a + (b - a) * share:g}" for a, b in zip(corner, other))

    bends = (
        f"L{towards(corner, before)}Q{corner[0]} {corner[1]} {towards(corner, after)}"
        for before, corner, after in zip(points, points[1:], points[2:])
    )
    return f"M{points[0][0]} {points[0][1]}{''.join(bends)}L{points[-1][0]} {points[-1][1]}"


def _words(edge: Edge) -> list[str]:
    count = counted(len(edge.tensors), "tensor") if edge.is_transfer or len(edge.tensors) > 1 else ""
    return list(filter(None, (count, total_size(edge.sizes))))


def _label_width(edge: Edge) -> int:
    return round(len(", ".join(words)) * _SMALL * _EM) + 10 if (words := _words(edge)) else 0


def _label(svg: Element, route: Route) -> None:
    if not (width := _label_width(route.edge)):
        return
    (x, y), (first, *rest), is_transfer = route.label, _words(route.edge), route.edge.is_transfer
    pill = {"x": x - width // 2, "y": y - 7, "width": width, "height": 14}
    _add(svg, "rect", **pill, rx=7, fill="white", stroke=_TRANSFER if is_transfer else "#d5dbe5")
    text = _text(svg, x, y + 4, first, width, _SMALL, text_anchor="middle")
    _set(text, fill=_TRANSFER if is_transfer else _MUTED)
    for word in rest:
        _add(text, "tspan", font_weight="bold").text = f", {word}"


def _set(element: Element, **attributes: object) -> None:
    element.attrib.update((name.replace("_", "-"), str(value)) for name, value in attributes.items())


def _add(parent: Element, tag: str, **attributes: object) -> Element:
    child = SubElement(parent, tag)
    _set(child, **attributes)
    return child


def _text(
    parent: Element, x: int, y: int, text: str, room: int, size: int = _SIZE, **more: object
) -> Element:
    element = _add(parent, "text", x=x, y=y, font_size=size, **more)
    element.text = _fitted(text, int(room / (size * _EM)))
    return element


def _tooltip(parent: Element, lines: Sequence[str]) -> None:
    _add(parent, "title").text = "\n".join(_fitted(line, _TIP_COLUMNS) for line in lines)


def _fitted(text: str, columns: int) -> str:
    """Returns the text without what XML cannot hold, and without its middle if it is too wide."""
    if any(unicodedata.east_asian_width(character) in "WF" for character in text[:columns] + text[-columns:]):
        columns //= 2
    if len(text) > columns:
        text = f"{text[: columns // 3]}…{text[columns // 3 + 1 - columns :]}"
    return "".join(character if character.isprintable() else "?" for character in text)
