"""The source lines that made each node, to and from a GraphDebugInfo."""

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import NamedTuple, TypeAlias

from fnmesh_protos.tf.graph_pb2 import GraphDebugInfo

# A longer stack loses its outermost frames.
MAX_FRAMES = 64
_OWN_PACKAGES = frozenset({"fnmesh", "fnmesh_graph", "fnmesh_protos"})


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    code: str


# The outermost frame comes first, as in a Python traceback.
Stack: TypeAlias = tuple[Frame, ...]
# Gives the text of a line of a file, as `linecache.getline` does.
LineReader: TypeAlias = Callable[[str, int], str]


def current_stack(read_line: LineReader | None = None) -> Stack:
    """Returns the frames that led here, less fnmesh's own."""
    frames: list[Frame] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and len(frames) < MAX_FRAMES:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _OWN_PACKAGES:
            file, line = frame.f_code.co_filename, frame.f_lineno or 0
            code = read_line(file, line).strip() if read_line else ""
            frames.append(Frame(file, line, frame.f_code.co_name, code))
        frame = frame.f_back
    return tuple(reversed(frames))


def key(function: str, node: str) -> str:
    return f"{node}@{function}"


def to_debug_info(stacks: Mapping[str, Stack]) -> GraphDebugInfo:
    """Stores stacks by `key`, with each file, frame and stack written once."""
    info = GraphDebugInfo()
    files: dict[str, int] = {}
    frames: dict[Frame, int] = {}
    traces: dict[Stack, int] = {}
    for name, stack in stacks.items():
        info.name_to_trace_id[name] = traces.setdefault(stack, len(traces))
    for stack, number in traces.items():
        info.traces_by_id[number].frame_id.extend(frames.setdefault(frame, len(frames)) for frame in stack)
    for frame, number in frames.items():
        stored = info.frames_by_id[number]
        stored.file_index = files.setdefault(frame.file, len(files))
        stored.line, stored.func, stored.code = frame.line, frame.function, frame.code
    # A path need not be UTF-8, but a protobuf string must.
    info.files.extend(file.encode(errors="backslashreplace").decode() for file in files)
    return info


def node_frames(info: GraphDebugInfo, function: str, node: str) -> list[Frame]:
    """Returns the frames of a function's node, outermost first. The list is empty if none were recorded."""
    for name in (key(function, node), node):
        if (trace := _find_trace(info, name)) is not None and (name != node or _is_unqualified(info)):
            return list(_read_trace(info, trace, {}))
    return []


def stacks_by_node(info: GraphDebugInfo, function: str) -> dict[str, Stack]:
    """Returns the frames of each of a function's nodes that has any, in one pass."""
    return _read_stacks(info, _names_by_function(info).get("" if _is_unqualified(info) else function, []))


def function_debug_info(info: GraphDebugInfo, function: str) -> GraphDebugInfo:
    """Returns the part that belongs to one function, keyed `node@function`."""
    return _qualified(function, stacks_by_node(info, function))


def split_debug_info(info: GraphDebugInfo) -> dict[str, GraphDebugInfo]:
    """Returns the part of each function that the keys name, in one pass."""
    return {
        name: _qualified(name, _read_stacks(info, keys))
        for name, keys in _names_by_function(info).items()
        if name
    }


def _is_unqualified(info: GraphDebugInfo) -> bool:
    """Returns whether the keys name no function.

    TensorFlow keys the stacks of a single function by bare node names.
    """
    return not any("@" in name for names in (info.name_to_trace_id, info.traces) for name in names)


def _names_by_function(info: GraphDebugInfo) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name in sorted({*info.name_to_trace_id, *info.traces}):
        grouped.setdefault(name.partition("@")[2], []).append(name)
    return grouped


def _read_stacks(info: GraphDebugInfo, names: list[str]) -> dict[str, Stack]:
    found = {name.partition("@")[0]: _find_trace(info, name) for name in names}
    known: dict[int, Frame | None] = {}
    return {node: _read_trace(info, trace, known) for node, trace in found.items() if trace}


def _qualified(function: str, stacks: Mapping[str, Stack]) -> GraphDebugInfo:
    return to_debug_info({key(function, node): stack for node, stack in stacks.items()})


def _find_trace(info: GraphDebugInfo, name: str) -> GraphDebugInfo.StackTrace | None:
    if name in info.name_to_trace_id:
        return info.traces_by_id.get(info.name_to_trace_id[name])
    return info.traces.get(name)


def _read_trace(
    info: GraphDebugInfo, trace: GraphDebugInfo.StackTrace, known: dict[int, Frame | None]
) -> Stack:
    """Skips what is dangling, since a damaged stack must not hide the error that it was to explain.

    `known` keeps the frames by their ids, as the stacks of a function share most of theirs.
    """
    numbers = trace.frame_id[-MAX_FRAMES:]
    for number in numbers:
        if number not in known:
            known[number] = _read_frame(info, info.frames_by_id.get(number))
    frames = tuple(filter(None, map(known.get, numbers)))
    return frames or tuple(filter(None, (_read_frame(info, x) for x in trace.file_line_cols[-MAX_FRAMES:])))


def _read_frame(info: GraphDebugInfo, stored: GraphDebugInfo.FileLineCol | None) -> Frame | None:
    if stored is None or not 0 <= stored.file_index < len(info.files):
        return None
    return Frame(info.files[stored.file_index], stored.line, stored.func, stored.code)
