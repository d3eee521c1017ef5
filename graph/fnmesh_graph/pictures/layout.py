"""Arranges an overview: a lane for each device, time running down, and edges that pass through no box.

An edge goes sideways only in the gap between two rows, on a stretch of a channel that no other edge uses. Its
label sits on that stretch, so labels cannot cover each other.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from fnmesh_graph.pictures.overview import Edge, Group, Overview

BOX_WIDTH, BOX_HEIGHT = 264, 54
MARGIN = 16
_MAX_BOXES = 300
_MAX_LANE_BOXES = 4  # side by side, in all lanes together unless there are more lanes
_BESIDE, _PADDING, _HEADING = 16, 26, 40
_CHANNEL, _GAP, _TRACK = 17, 14, 7


@dataclass(eq=False)
class Box:
    group: Group
    row: int
    left: int = 0
    top: int = 0

    @property
    def middle(self) -> int:
        return self.left + BOX_WIDTH // 2


@dataclass(eq=False)
class Route:
    edge: Edge
    source: Box
    target: Box
    start: int = 0  # where it leaves its source's bottom
    track: int = 0  # where it runs past the rows between
    end: int = 0  # where it meets its target's top
    points: list[tuple[int, int]] = field(default_factory=list)
    label: tuple[int, int] = (0, 0)  # its middle


class Layout:
    def __init__(self, overview: Overview, top: int, label_width: Callable[[Edge], int]) -> None:
        boxes = _rows(overview)
        self.boxes = list(boxes.values())
        self.lanes = _place_across(self.boxes, overview.devices)  # the left and right of each device's
        self.routes = [
            Route(edge, boxes[edge.source], boxes[edge.target])
            for edge in _worth_drawing(overview, [edge for edge in overview.edges if edge.target in boxes])
        ]
        _choose_ports(self.routes)
        _choose_tracks(self.routes, self.boxes)
        self.bottom = _place_down(self.boxes, self.routes, top + _HEADING, label_width)
        rights = [*(right for _, right in self.lanes.values()), *(route.track for route in self.routes)]
        self.right = max(rights, default=0)


def _rows(overview: Overview) -> dict[Group, Box]:
    groups = overview.groups[:_MAX_BOXES]
    sources, targets = defaultdict(list), defaultdict(list)
    for edge in overview.edges:
        sources[edge.target].append(edge.source)
        targets[edge.source].append(edge.target)
    abreast = max(1, _MAX_LANE_BOXES // max(1, len(overview.devices)))
    taken: Counter[tuple[str, int]] = Counter()
    boxes: dict[Group, Box] = {}

    def put(group: Group, rows: Iterator[int]) -> None:
        boxes[group] = Box(group, next(row for row in rows if taken[group.device, row] < abreast))
        taken[group.device, boxes[group].row] += 1

    for group in groups:
        put(group, itertools.count(max((boxes[source].row + 1 for source in sources[group]), default=0)))
    # A group that waits for nothing moves down to its first user, which shortens its edges.
    for group in reversed(groups):
        if not sources[group] and (rows := [boxes[user].row for user in targets[group] if user in boxes]):
            taken[group.device, boxes[group].row] -= 1
            put(group, itertools.count(min(rows) - 1, -1))
    return boxes


def _place_across(boxes: Sequence[Box], devices: Sequence[str]) -> dict[str, tuple[int, int]]:
    lanes, left, step = {}, MARGIN, BOX_WIDTH + _BESIDE
    for device in devices:
        rows = defaultdict(list)
        for box in boxes:
            if box.group.device == device:
                rows[box.row].append(box)
        abreast = max(map(len, rows.values()), default=1)
        for row in rows.values():
            for column, box in enumerate(row):
                box.left = left + _PADDING + (abreast - len(row)) * step // 2 + column * step
        lanes[device] = (left, left + 2 * _PADDING + abreast * step - _BESIDE)
        left = lanes[device][1] + _BESIDE
    return lanes


def _worth_drawing(overview: Overview, edges: Sequence[Edge]) -> Iterator[Edge]:
    """Yields the edges to draw.

    Between groups, an edge within a device is left out if other edges already lead the same way.
    """
    ancestors: dict[Group, set[Group]] = defaultdict(set)
    indirect: dict[Group, set[Group]] = defaultdict(set)
    for edge in edges:  # they come in the order of their targets
        ancestors[edge.target] |= {edge.source, *ancestors[edge.source]}
        indirect[edge.target] |= ancestors[edge.source]
    for edge in edges:
        if not overview.is_grouped or edge.is_transfer or edge.source not in indirect[edge.target]:
            yield edge


def _choose_ports(routes: Sequence[Route]) -> None:
    """Spreads each box's edges along its side, in the order of where they go."""
    leaving, arriving = defaultdict(list), defaultdict(list)
    for route in routes:
        leaving[route.source].append(route)
        arriving[route.target].append(route)
    for box, own in leaving.items():
        for route, x in zip(sorted(own, key=lambda route: route.target.middle), _spread(box, len(own))):
            route.start = x
    for box, own in arriving.items():
        for route, x in zip(sorted(own, key=lambda route: route.start), _spread(box, len(own))):
            route.end = x
    for route in routes:
        if (
            len(arriving[route.target]) == 1
            and abs(route.start - route.target.middle) < BOX_WIDTH // 2 - _GAP
        ):
            route.end = route.start
        elif len(leaving[route.source]) == 1 and abs(route.end - route.source.middle) < BOX_WIDTH // 2 - _GAP:
            route.start = route.end
    # Two edges on one line would read as one.
    starts = {(route.source.row + 1, route.start): route for route in routes}
    for route in routes:
        if starts.get((route.target.row, route.end), route) is not route:
            route.end += 2 * _TRACK


def _spread(box: Box, count: int) -> list[int]:
    return [box.left + BOX_WIDTH * (i + 1) // (count + 1) for i in range(count)]


def _choose_tracks(routes: Sequence[Route], boxes: Sequence[Box]) -> None:
    blocked: dict[int, set[int]] = defaultdict(set)  # for each x, the rows that cannot be passed there

    def block(xs: range, rows: set[int]) -> None:
        for x in xs:
            blocked[x] |= rows

    for box in boxes:
        block(range(box.left - _TRACK, box.left + BOX_WIDTH + _TRACK + 1), {box.row})
    for route in sorted(routes, key=lambda route: route.target.row - route.source.row):
        between = set(range(route.source.row + 1, route.target.row))
        outwards = (route.start + side * step for step in itertools.count(2, 2) for side in (1, -1))
        route.track = next(
            x
            for x in itertools.chain((route.start, route.end), outwards)
            if x > _TRACK and between.isdisjoint(blocked[x])
        )
        if between:
            block(range(route.track - _TRACK + 1, route.track + _TRACK), between | {route.target.row})


class _Gap:
    """The room between two rows."""

    def __init__(self, top: int) -> None:
        self._top = top
        self._channels: list[list[tuple[int, int]]] = []

    def reserve(self, start: int, end: int, label_width: int) -> int:
        """Returns the height at which an edge may go from `start` to `end`, with a label half way."""
        reach = max(abs(end - start), label_width) // 2 + _TRACK
        left, right = (start + end) // 2 - reach, (start + end) // 2 + reach
        free = (all(right < a or b < left for a, b in taken) for taken in [*self._channels, []])
        channel = next(i for i, is_free in enumerate(free) if is_free)
        self._channels += [[]] * (channel == len(self._channels))
        self._channels[channel].append((left, right))
        return self._top + _GAP + channel * _CHANNEL

    @property
    def bottom(self) -> int:
        return self._top + _GAP + max(1, len(self._channels)) * _CHANNEL + 2


def _order(route: Route) -> int:
    """Orders the edges of a channel.

    Of edges that go the same way, the one that starts furthest along takes the top channel: none cross.
    """
    return route.start if route.end < route.start else -route.start


def _place_down(
    boxes: Sequence[Box], routes: Sequence[Route], top: int, label_width: Callable[[Edge], int]
) -> int:
    for row in sorted({box.row for box in boxes}):
        for box in boxes:
            if box.row == row:
                box.top = top
        for route in routes:
            if route.target.row == row:
                route.points.append((route.end, top))
        gap = _Gap(top + BOX_HEIGHT)
        following = min((box.row for box in boxes if box.row > row), default=None)
        for route in sorted(routes, key=lambda route: (route.target.row == following, _order(route))):
            is_first, is_last = route.source.row == row, route.target.row == following
            if not is_first and not is_last:
                continue
            if is_first:
                route.points.append((route.start, top + BOX_HEIGHT))
            start, end = route.start if is_first else route.track, route.end if is_last else route.track
            # The label goes on the longer of the two sideways stretches.
            first_is_longer = abs(route.start - route.track) > abs(route.end - route.track)
            is_labelled = (is_first and is_last) or is_first == first_is_longer
            if is_labelled or start != end:
                y = gap.reserve(start, end, label_width(route.edge) if is_labelled else 0)
                route.points += [(start, y), (end, y)] if start != end else []
                route.label = ((start + end) // 2, y) if is_labelled else route.label
        top = gap.bottom if following is not None else top + BOX_HEIGHT
    return top + MARGIN
