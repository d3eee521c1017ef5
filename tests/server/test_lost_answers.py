"""What is lost with a connection makes no call run twice or out of order, and leaves nothing behind."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import fnmesh
from fnmesh import op
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_server import limits
from fnmesh_server.api.sessions.answers import KeptAnswers
from fnmesh_server.state.outcomes import CallKey, Outcomes, Reply
from tests.faults.proxy import Proxy
from tests.server.functions import add, register
from tests.server.support import eventually, refused


def test_a_large_read_and_a_failure_stay_ahead_of_a_write(server, mesh):
    values, index = mesh.variable("values", np.zeros(1 << 16, np.int32)), mesh.variable("index", np.int32(7))

    def write(values, index):
        values.assign(values.read() + 1)
        index.assign(np.int32(0))

    read = register(mesh, lambda values: values.read(), values)
    look_up = register(mesh, lambda index: op.GatherV2(np.int32([5]), index.read(), 0), index)
    write = register(mesh, write, values, index)
    with Proxy(server.port) as proxy, fnmesh.connect(proxy.address, namespace=mesh.namespace) as client:
        client.call(read, values)
        with proxy.holding("answer", read.name.encode()):
            calls = (
                client.submit(read, values),
                client.submit(look_up, index),
                client.submit(write, values, index),
            )
            eventually(lambda: index.read() == 0)
            proxy.cut()
        assert not calls[0].result()[0].any()
        with refused("INVALID_ARGUMENT"):
            calls[1].result()
        assert calls[2].result() == [] and (values.read() == 1).all()


def test_answers_that_nobody_settles_make_room_for_newer_ones(monkeypatch):
    monkeypatch.setattr(limits, "MAX_KEPT_ANSWER_BYTES", 100)
    answers = KeptAnswers(outcomes := Outcomes(), journal=None)
    replies = {
        CallKey("", str(size)): Reply(results=[np.zeros(size, np.uint8)]) for size in (60, 30, 70, 101)
    }
    for key, reply in replies.items():
        answers.keep(key, reply)
    assert [answers.find(key) is reply for key, reply in replies.items()] == [False, True, True, False]
    outcomes.keep(CallKey("", "write"), Reply(), wrote=True)
    assert [answers.find(CallKey("", size)).code.name for size in ("60", "101")] == ["ABORTED"] * 2


def test_a_call_with_no_id_never_gets_the_answer_of_another(mesh):
    def answer(name, **options):
        call = pb.CallRequest(namespace=mesh.namespace, read_variable={"name": name})
        (frame,) = mesh.transport.open("CallStream", iter([pb.ClientFrame(tag=1, call=call, **options)]))
        return frame.WhichOneof("content")

    mesh.variable("present", 1)
    assert answer("absent", keeps_answer=True) == "failure"
    assert answer("present") == "response"


@pytest.mark.parametrize("is_a_call", [True, False])
def test_a_client_that_has_slept_for_longer_than_outcomes_are_kept_sends_nothing_again(
    server, mesh, is_a_call
):
    total, now = mesh.variable("total", np.int32(0)), time.time
    function = register(mesh, add, total, np.int32(0))
    with (
        Proxy(server.port) as proxy,
        fnmesh.connect(proxy.address, namespace=mesh.namespace) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        client.call(function, total, 0)
        own = client.functions[function.name]
        with proxy.holding("answer", function.name.encode()):
            request = thread.submit(own, total, 1) if is_a_call else thread.submit(own.remove)
            eventually(lambda: total.read() == 1 or function.name not in mesh.functions)
            with mock.patch.object(time, "time", lambda: now() + 3600):
                proxy.cut()
                with refused("UNAVAILABLE", "slept.* may or may not"):
                    request.result()


def test_a_tensor_is_freed_although_the_notice_is_lost(server, mesh):
    def used():
        return sum(worker.memory_used for worker in mesh.workers())

    with Proxy(server.port) as proxy, fnmesh.connect(proxy.address, namespace=mesh.namespace) as client:
        kept, dropped = (client.run_op("Fill", [1 << 18], value, keep=True)[0] for value in (1, 2))
        before = used()
        with proxy.holding("request", mesh.namespace.encode()):
            dropped.free()
            eventually(lambda: proxy.is_holding)
            proxy.cut()
        assert kept.read().all()
        eventually(lambda: used() <= before - (1 << 20))
