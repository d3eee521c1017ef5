"""Tells clients how the calls of a namespace spend their time, on the coordinator and on the workers."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fnmesh_protos.v1.link_pb2 import Spans
from fnmesh_protos.v1.mesh_pb2 import ProfileEvents
from fnmesh_server.coordinator import clock
from fnmesh_server.transactions.actions import Send
from fnmesh_server.transactions.calls import Call

_FLUSH_SECONDS = 0.1
# At the end, how long to wait for the workers' spans of the last calls.
_PATIENCE_SECONDS = 2
_MAX_UNSENT = 200_000


@dataclass
class _Attempt:
    call_id: str
    function: str
    dispatched_at: float
    workers: set[str]  # those that have yet to send their spans


@dataclass(eq=False)
class _Profile:
    namespace: str
    began: float = field(default_factory=clock)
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
        self._profiles: list[_Profile] = []

    @property
    def is_recording(self) -> bool:
        return bool(self._profiles)

    async def record(
        self, namespace: str, until: Awaitable[object], send: Callable[[ProfileEvents], Awaitable[None]]
    ) -> None:
        """Sends an empty message once it has begun, and then the spans of the namespace's calls."""
        profile = _Profile(namespace)
        self._profiles.append(profile)
        ended = asyncio.ensure_future(until)

        async def flush() -> None:
            events, profile.unsent = profile.unsent, ProfileEvents()
            if events.spans:
                await send(events)

        try:
            await send(ProfileEvents())
            while not ended.done():
                await asyncio.wait([ended], timeout=_FLUSH_SECONDS)
                await flush()
            profile.is_ending = True
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    while profile.attempts:
                        await asyncio.sleep(_FLUSH_SECONDS / 10)
            await flush()
        finally:
            ended.cancel()
            self._profiles.remove(profile)

    def on_dispatch(self, call: Call, orders: Sequence[Send]) -> None:
        for profile in self._watching(call) if self._profiles else ():
            attempt = _Attempt(call.request.key.call_id, call.title, call.dispatched_at, set(call.workers))
            for order in orders:
                order.message.run.profile = True
                profile.attempts[order.message.run.attempt] = attempt

    def on_spans(self, worker: str, spans: Spans) -> None:
        for profile in self._profiles:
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

    def on_end(self, call: Call, answer: object) -> None:
        if not self._profiles:
            return
        now = clock()
        marks = [call.arrived_at, call.locked_at, call.dispatched_at, call.reported_at]
        steps = [("queue", "queue"), ("plan", "plan"), ("on the workers", "wait"), ("commit", "commit")]
        for profile in self._watching(call):
            details = {"call_id": call.request.key.call_id, "function": call.title}
            profile.add(call.arrived_at, now - call.arrived_at, name=call.title, category="call", **details)
            for (name, category), start, stop in zip(steps, marks, [*marks[1:], now]):
                if start:
                    profile.add(start, (stop or now) - start, name=name, category=category, **details)

    def _watching(self, call: Call) -> list[_Profile]:
        return [
            profile
            for profile in self._profiles
            if profile.namespace == call.request.key.namespace
            and call.arrived_at >= profile.began
            and not profile.is_ending
        ]
