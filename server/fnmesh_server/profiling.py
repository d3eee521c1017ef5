"""Tells clients how the calls of a namespace spend their time, on the coordinator and on the workers."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from fnmesh_protos.errors import invalid
from fnmesh_protos.v1.link_pb2 import Spans
from fnmesh_protos.v1.mesh_pb2 import ProfileEvents, ProfileRequest
from fnmesh_server.calls import Call
from fnmesh_server.catalog import namespace_of
from fnmesh_server.handlers import parse

_FLUSH_SECONDS = 0.1
# At the end, how long to wait for the workers' accounts of the last calls.
_PATIENCE_SECONDS = 2
_MAX_UNSENT = 200_000


@dataclass
class _Attempt:
    call_id: str
    function: str
    dispatched_at: float
    workers: set[str]  # those that have yet to give their account


@dataclass(eq=False)
class _Profile:
    namespace: str
    began: float = field(default_factory=time.perf_counter)
    unsent: ProfileEvents = field(default_factory=ProfileEvents)
    attempts: dict[int, _Attempt] = field(default_factory=dict)
    is_ending: bool = False

    def add(self, start: float, seconds: float, **details: Any) -> None:
        if len(self.unsent.spans) < _MAX_UNSENT:
            self.unsent.spans.add(start_seconds=start - self.began, seconds=seconds, **details)
        else:
            self.unsent.dropped_spans += 1


class Profiler:
    def __init__(self) -> None:
        self.profiles: list[_Profile] = []

    async def serve(self, context: Any) -> None:
        if not isinstance(raw := await context.read(), bytes):
            raise invalid("a profile starts with a request")
        profile = _Profile(namespace_of(parse(ProfileRequest, raw).namespace))
        self.profiles.append(profile)
        ended = asyncio.create_task(context.read())
        try:
            await context.write(b"")
            while not ended.done():
                await asyncio.wait([ended], timeout=_FLUSH_SECONDS)
                await self._flush(profile, context)
            profile.is_ending = True
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    while profile.attempts:
                        await asyncio.sleep(_FLUSH_SECONDS / 10)
            await self._flush(profile, context)
        finally:
            ended.cancel()
            self.profiles.remove(profile)

    def on_dispatch(self, call: Call, attempt: int, workers: Iterable[str]) -> bool:
        """Whether the workers should give an account of the attempt."""
        watching = self._watching(call)
        for profile in watching:
            profile.attempts[attempt] = _Attempt(call.call_id, call.title, call.dispatched_at, set(workers))
        return bool(watching)

    def on_spans(self, worker: str, spans: Spans) -> None:
        for profile in self.profiles:
            if (attempt := profile.attempts.get(spans.attempt)) is None:
                continue
            attempt.workers.discard(worker)
            if not attempt.workers:
                del profile.attempts[spans.attempt]
            for span in spans.spans:
                profile.add(
                    attempt.dispatched_at + span.start_seconds,
                    span.seconds,
                    name=span.name,
                    category=span.category,
                    process=worker,
                    call_id=attempt.call_id,
                    function=attempt.function,
                    device=span.device,
                    bytes=span.bytes,
                )

    def on_end(self, call: Call) -> None:
        now = time.perf_counter()
        marks = [call.arrived_at, call.locked_at, call.dispatched_at, call.reported_at]
        steps = [("queue", "queue"), ("plan", "plan"), ("on the workers", "wait"), ("commit", "commit")]
        for profile in self._watching(call):
            details = {"call_id": call.call_id, "function": call.title}
            profile.add(call.arrived_at, now - call.arrived_at, name=call.title, category="call", **details)
            for (name, category), start, stop in zip(steps, marks, [*marks[1:], now]):
                if start:
                    profile.add(start, (stop or now) - start, name=name, category=category, **details)

    def _watching(self, call: Call) -> list[_Profile]:
        return [
            profile
            for profile in self.profiles
            if profile.namespace == call.namespace
            and call.arrived_at >= profile.began
            and not profile.is_ending
        ]

    async def _flush(self, profile: _Profile, context: Any) -> None:
        events, profile.unsent = profile.unsent, ProfileEvents()
        if events.spans:
            await context.write(events.SerializeToString())
