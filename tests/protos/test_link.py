import asyncio
import contextlib
import gc
import logging
import random
import weakref

import numpy as np
import pytest
import uvloop

from fnmesh_protos import buffers, tensors
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.transport import link, shared_memory, wire
from fnmesh_protos.transport.link import Security
from fnmesh_protos.v1.link_pb2 import Hello, Message
from fnmesh_protos.values import Composite
from tests.mutation import mutate_bytes
from tests.protos.frames import WHOLE, chunked_frames, frame, header

SECURITY = Security(b"secret")
HELLO = frame(Message(hello=Hello(secret=SECURITY.secret)))
VALUES = [
    np.arange(6, dtype=np.int16).reshape(2, 3).T,
    np.array(True),
    np.zeros((0, 3)),
    Composite("list", (tensors.strings([b"", b"a\0"]), Composite("empty"))),
]
LARGE = np.arange(3 << 20)


def plain(value):
    if isinstance(value, Composite):
        return value.kind, list(map(plain, value.parts))
    return value.dtype, value.shape, value.tolist()


class Inbox:
    """Each message with its values, and None for each link that closes."""

    def __init__(self):
        self._events = asyncio.Queue()

    def on_message(self, link, message, values):
        self._events.put_nowait((message, values))

    def on_values_lost(self, link, message, error):
        self._events.put_nowait((message, error))

    def on_close(self, link):
        self._events.put_nowait(None)

    async def get(self):
        return await asyncio.wait_for(self._events.get(), 60)

    async def until_closed(self):
        events = []
        while event := await self.get():
            events.append(event)
        return events


def with_listener(scenario):
    async def run():
        inbox = Inbox()
        server, address = await link.listen("127.0.0.1:0", inbox, SECURITY)
        with contextlib.closing(server):
            await scenario(address, inbox)

    uvloop.run(run())


async def feed(address, inbox, raw, *, hang_up=True):
    _, writer = await asyncio.open_connection(*link.split_address(address))
    with contextlib.closing(writer):
        writer.write(raw)
        if hang_up:
            writer.close()
        return await inbox.until_closed()


def test_small_messages_pass_a_large_one_and_a_cancelled_one_never_arrives():
    async def scenario(address, inbox):
        sender = await link.dial(address, Inbox(), SECURITY)
        withdrawn = sender.send(Message(commit=1), [LARGE])
        sender.send(Message(commit=2), [LARGE])
        await asyncio.sleep(0)
        withdrawn.cancel()
        sender.send(Message(commit=3), VALUES)
        (small, values), (large, (array,)) = await inbox.get(), await inbox.get()
        assert (small.commit, large.commit) == (3, 2)
        assert list(map(plain, values)) == list(map(plain, VALUES))
        np.testing.assert_array_equal(array, LARGE)
        sender.finish()
        assert await inbox.until_closed() == []

    with_listener(scenario)


def test_queued_messages_leave_in_order_ahead_of_whatever_follows():
    async def scenario(address, inbox):
        sender = await link.dial(address, Inbox(), SECURITY)
        sender.queue(Message(commit=1))
        sender.queue(Message(commit=2))
        sender.flush()
        assert [(await inbox.get())[0].commit for _ in range(2)] == [1, 2]
        for values in (VALUES, [LARGE]):
            sender.queue(Message(commit=3))
            sender.send(Message(commit=4), values)
            assert [(await inbox.get())[0].commit for _ in range(2)] == [3, 4]
        sender.queue(Message(commit=5))
        sender.finish()
        assert [message.commit for message, _ in await inbox.until_closed()] == [5]

    with_listener(scenario)


@pytest.mark.parametrize(
    "greeting",
    [b"", frame(Message(hello=Hello(secret=b"wrong"))), header(WHOLE, size=1 << 40)],
    ids=["none", "wrong", "enormous"],
)
def test_a_stranger_is_not_heard(greeting):
    async def scenario(address, inbox):
        assert await feed(address, inbox, greeting + frame(Message(commit=1)), hang_up=False) == []

    with_listener(scenario)


def test_damaged_frames_close_their_link_and_no_other(caplog):
    good = frame(Message(commit=1), VALUES) + chunked_frames(1, Message(commit=2), VALUES)
    caplog.set_level(logging.ERROR)

    async def scenario(address, inbox):
        bystander = await link.dial(address, Inbox(), SECURITY)
        rng = random.Random(0)
        assert len(await feed(address, inbox, HELLO + good)) == 2
        counts = {len(await feed(address, inbox, HELLO + mutate_bytes(rng, good))) for _ in range(1000)}
        assert counts >= {0, 1, 2}
        bystander.send(Message(commit=7))
        assert (await inbox.get())[0].commit == 7
        bystander.close()

    with_listener(scenario)
    assert not caplog.records


@pytest.mark.parametrize("size", [100_000, len(LARGE)], ids=["whole", "chunked"])
@pytest.mark.parametrize("lends", [False, True])
def test_values_that_do_not_fit_are_dropped_and_the_link_stays(monkeypatch, size, lends):
    def no_memory(size):
        raise MemoryError

    def no_descriptors(*args):
        raise invalid("shared memory is out of reach")

    async def scenario(address, inbox):
        with monkeypatch.context() as patch:
            patch.setattr(buffers, "allocate", no_memory)
            sender = await link.dial(address, Inbox(), SECURITY)
            sender.send(Message(commit=0))
            await inbox.get()
        await asyncio.sleep(0.05)
        sender.shares_memory = lends
        monkeypatch.setattr(shared_memory, "attach", no_descriptors)
        sending = sender.send(Message(commit=1), [LARGE[:size]])
        message, error = await inbox.get()
        assert (message.commit, error.code.name) == (1, "RESOURCE_EXHAUSTED")
        await (sending or asyncio.sleep(0))
        sender.send(Message(commit=2))
        assert (await inbox.get())[0].commit == 2

    with_listener(scenario)


def test_lent_values_stay_whole_while_they_are_held_and_the_rest_go_by_the_socket():
    images = [np.full(70_000 + 999 * number, number, np.float32) for number in range(24)]

    async def scenario(address, inbox):
        sender = await link.dial(address, Inbox(), SECURITY)
        sender.most_copied_bytes = 1 << 18
        while not sender.shares_memory:
            await asyncio.sleep(0.01)
        assert not any(sender.send(Message(commit=1), [image]) for image in images)
        held = [(await inbox.get())[1][0] for _ in images]
        assert set(map(shared_memory.is_borrowed, held)) == {False, True}
        for found, image in zip(held, images):
            np.testing.assert_array_equal(found, image)

    with_listener(scenario)


def test_shared_memory_that_cannot_be_attached_comes_again_in_chunks(monkeypatch):
    refusals = []

    def refuse(*args):
        refusals.append(args)
        raise invalid("shared memory is out of reach")

    async def scenario(address, inbox):
        sender = await link.dial(address, Inbox(), SECURITY)
        while not sender.shares_memory:
            await asyncio.sleep(0.01)
        monkeypatch.setattr(shared_memory, "attach", refuse)
        sender.send(Message(commit=1), [LARGE, *VALUES])
        _, (array, *values) = await inbox.get()
        np.testing.assert_array_equal(array, LARGE)
        assert list(map(plain, values)) == list(map(plain, VALUES))

    with_listener(scenario)
    assert len(refusals) == 1


@pytest.mark.parametrize("lends", [False, True])
def test_a_send_that_fails_tells_the_receiver(monkeypatch, lends):
    async def fail_later(*args):
        raise MemoryError

    async def scenario(address, inbox):
        sender = await link.dial(address, Inbox(), SECURITY)
        while not sender.shares_memory:
            await asyncio.sleep(0.01)
        sender.shares_memory = lends
        monkeypatch.setattr(link.Link, "_send_chunks", fail_later)
        monkeypatch.setattr(shared_memory.Segment, "fill", lambda *args: 1 / 0)
        sender.send(Message(commit=1), [LARGE])
        message, error = await inbox.get()
        assert (message.commit, error.code.name) == (1, "RESOURCE_EXHAUSTED")

    with_listener(scenario)


def test_damaged_values_are_decoded_or_refused():
    layout, parts, _ = wire.pack(VALUES)
    payload, rng, refusals = b"".join(parts), random.Random(0), 0
    for _ in range(5000):
        damaged = rng.choice([(mutate_bytes(rng, layout), payload), (layout, mutate_bytes(rng, payload))])
        try:
            wire.unpack(damaged[0], np.frombuffer(damaged[1], np.uint8))
        except Error as error:
            assert error.code.name in ("INVALID_ARGUMENT", "UNIMPLEMENTED")
            refusals += 1
    assert refusals > 1000


def test_a_payload_is_freed_with_its_values_without_waiting_for_the_collector():
    layout, parts, _ = wire.pack(VALUES)
    payload = np.frombuffer(b"".join(parts), np.uint8).copy()
    watched = weakref.ref(payload)
    gc.disable()
    try:
        wire.unpack(layout, payload)
        del payload
        assert watched() is None
    finally:
        gc.enable()
