"""The callbacks of a call's future may block, and may make calls of their own."""

import queue
import threading

from tests.functions import unary
from tests.server.support import PATIENCE


def test_callbacks_that_make_calls_do_not_hang_the_stream(mesh):
    negate, results = mesh.register(unary("negate")), queue.SimpleQueue()
    for number in range(100):
        negate.submit(number).add_done_callback(
            lambda done: results.put(negate.submit(*done.result()).result())
        )
    assert sorted(results.get(timeout=PATIENCE)[0] for _ in range(100)) == list(range(100))


def test_a_blocked_callback_delays_only_the_later_ones_of_its_own_future(mesh):
    gate, order = threading.Event(), queue.SimpleQueue()
    call = mesh.register(unary("negate")).submit(
        1
    )  # a first call, which is not answered before it is planned
    main = threading.current_thread()
    call.add_done_callback(lambda _: order.put(threading.current_thread() is main or gate.wait(PATIENCE)))
    call.add_done_callback(lambda _: order.put("second"))
    assert (call.result(PATIENCE), mesh.submit("negate", 2).result(PATIENCE)) == ([-1], [-2])
    gate.set()
    assert [order.get(timeout=PATIENCE) for _ in range(2)] == [True, "second"]
