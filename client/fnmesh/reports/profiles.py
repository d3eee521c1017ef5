"""Records how calls spend their time, as a trace that Perfetto opens."""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import methodcaller
from pathlib import Path
from typing import Any, Self

from fnmesh.steps import Steps, run_async, run_blocking
from fnmesh.transport.base import Transport
from fnmesh_protos.errors import Error
from fnmesh_protos.v1.mesh_pb2 import ProfileEvents, ProfileRequest

_Span = ProfileEvents.Span


class Profile:
    """Records every client's calls in the mesh's namespace, within `with` or `async with`."""

    def __init__(self, mesh: Any, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._mesh = mesh
        self._spans: list[_Span] = []
        self._dropped = 0
        self._failure: Error | None = None

    def __enter__(self) -> Self:
        return run_blocking(self._begin(self._mesh.blocking.transport))

    def __exit__(self, *exception: object) -> None:
        run_blocking(self._end())

    async def __aenter__(self) -> Self:
        return await run_async(self._begin(self._mesh.transport))

    async def __aexit__(self, *exception: object) -> None:
        await run_async(self._end())

    def _begin(self, transport: Transport) -> Steps[Self]:
        self.path.touch()  # a bad path should fail before the work, not after it
        self._put, requests = transport.new_outbox()
        self._put([ProfileRequest(namespace=self._mesh.namespace)])
        stream = transport.open("Profile", requests)
        yield transport.next_message(stream)  # it says that the profile has begun
        self._join = transport.spawn(self._read(transport, stream))
        return self

    def _read(self, transport: Transport, stream: Any) -> Steps[None]:
        try:
            while (events := (yield transport.next_message(stream))) is not None:
                self._spans += events.spans
                self._dropped += events.dropped_spans
        except Error as error:
            self._failure = error

    def _end(self) -> Steps[None]:
        self._put(None)
        yield self._join()
        self.path.write_text(json.dumps({"traceEvents": list(_events(self._spans))}))
        if self._failure is not None or self._dropped:
            cause = self._failure or f"{self._dropped} spans came faster than they could be read"
            warnings.warn(f"the profile in {self.path} is not complete: {cause}", stacklevel=4)


def _events(spans: Sequence[_Span]) -> Iterator[dict[str, Any]]:
    """Yields Trace Event records: a process for the coordinator and for each worker, and their tracks."""
    by_process: dict[str, list[_Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.start_seconds, -span.seconds)):
        by_process[span.process].append(span)
    tid = len(by_process)
    for pid, process in enumerate(sorted(by_process, key=lambda name: (len(name), name)), 1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process or "coordinator"}}
        for title, track in _tracks(by_process[process]):
            tid += 1
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": title}}
            for span in track:
                details = {"call": span.call_id, "function": span.function, "bytes": span.bytes}
                start, stop = _nanoseconds(span)
                yield {
                    "ph": "X",
                    "name": span.name.replace("/job:worker/replica:0/", ""),
                    "cat": span.category,
                    "pid": pid,
                    "tid": tid,
                    "ts": start / 1000,
                    "dur": (stop - start) / 1000,
                    "args": {key: value for key, value in details.items() if value},
                }


def _nanoseconds(span: _Span) -> tuple[int, int]:
    return round(span.start_seconds * 1e9), round((span.start_seconds + span.seconds) * 1e9)


@dataclass
class _Track:
    """A row of the trace. Its spans must nest."""

    spans: list[_Span] = field(default_factory=list)
    unfinished: list[_Span] = field(default_factory=list)  # outermost first

    def fit(self, span: _Span) -> int:
        """Returns 2 if the span nests in one of its own call, 1 if the track is free, and otherwise 0."""
        start, stop = _nanoseconds(span)
        while self.unfinished and _nanoseconds(self.unfinished[-1])[1] <= start:
            self.unfinished.pop()
        if not self.unfinished:
            return 1
        outer = self.unfinished[-1]
        return 2 * (outer.call_id == span.call_id and stop <= _nanoseconds(outer)[1])


def _tracks(spans: Sequence[_Span]) -> list[tuple[str, list[_Span]]]:
    tracks: dict[str, list[_Track]] = defaultdict(list)
    for span in spans:
        kind = "calls" if not span.process else span.device.rpartition("/device:")[2] or "variables"
        kind = "transfers" if span.category == "transfer" else kind
        track = max(tracks[kind], key=methodcaller("fit", span), default=None)
        if track is None or not track.fit(span):
            tracks[kind].append(track := _Track())
        track.spans.append(span)
        track.unfinished.append(span)
    return [(kind, track.spans) for kind in sorted(tracks) for track in tracks[kind]]
