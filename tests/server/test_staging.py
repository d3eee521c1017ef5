"""Large tensors pass between a client on another machine and the workers, and not through the coordinator."""

import asyncio
import contextlib
import select
import socket
import threading
from unittest import mock

import numpy as np
import psutil
import pytest

import fnmesh
from fnmesh import op
from fnmesh.transport.session import PendingCall
from fnmesh.transport.staging import TensorPorts
from fnmesh_protos.transport import link, staging
from fnmesh_worker.plans.tensor_port import TensorPort
from tests.server.functions import register
from tests.server.support import (
    FIRST,
    PATIENCE,
    SECOND,
    Server,
    await_workers,
    long_test,
    on_call_socket,
    refused,
)

LARGE = np.random.default_rng(0).integers(0, 1000, (3, staging.MIN_BYTES // 8), np.int32)


@fnmesh.trace
def spread(first, both, unused, small):
    with fnmesh.device(FIRST):
        here = first + both
    with fnmesh.device(SECOND):
        there = both * small
    return there, small + 1, here, op.Transpose(there, [1, 0])


def check_spread(results):
    wanted = ((LARGE + 1) * 2, 3, 2 * LARGE + 1, (LARGE.T + 1) * 2)
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(got, want)


def call_spread(mesh):
    return spread.on(mesh)(LARGE, LARGE + 1, LARGE, np.int32(2))


@pytest.fixture
def far(mesh):
    return on_call_socket(mesh, is_local=False)


@contextlib.contextmanager
def watching(name, before=lambda *args: None):
    """Yields the places that a method of the tensor ports was given."""
    places, method = [], getattr(TensorPorts, name)

    def watch(self, endpoint, place, tensors, call):
        before(place)
        method(self, endpoint, place, tensors, call)
        places.append(place)

    with mock.patch.object(TensorPorts, name, watch):
        yield places


def bytes_read_by(server):
    return psutil.Process(server.process.pid).io_counters().read_chars


@pytest.mark.parametrize("is_in_reach", [True, False])
def test_each_worker_gets_and_gives_only_its_own_tensors(server, far, is_in_reach):
    if not is_in_reach:
        far.transport.ports._dial = lambda endpoint, place: None
    before = bytes_read_by(server)
    with watching("upload") as uploads, watching("fetch") as fetches:
        check_spread(call_spread(far))
    assert sorted(list(place.positions) for place in uploads) == [[0, 1], [1]]
    assert sorted(list(place.positions) for place in fetches) == [[0, 3], [2]]
    assert (bytes_read_by(server) - before < LARGE.nbytes) == is_in_reach


def test_a_write_takes_a_staged_argument_and_its_results_go_through_the_coordinator(far):
    total = far.variable("total", LARGE, device=SECOND)

    @fnmesh.trace
    def add(total, x):
        total.assign_add(x)
        return total.read()

    with watching("upload") as uploads, watching("fetch") as fetches:
        np.testing.assert_array_equal(add(total, LARGE), 2 * LARGE)
        assert (len(uploads), len(fetches)) == (1, 0)
        np.testing.assert_array_equal(total.read(), 2 * LARGE)
        assert len(fetches) == 1


@pytest.mark.parametrize("shards", [1, 2, 3])
def test_the_value_of_a_variable_goes_straight_to_its_shards_and_back(server, far, shards):
    value, before = np.concatenate([LARGE, LARGE + 1, LARGE[:1] + 2]), bytes_read_by(server)
    variable = far.variable("table", value, shards=shards)
    np.testing.assert_array_equal(variable.read_rows([6, 0, 3])[:, :9], value[[6, 0, 3], :9])
    before += 3 * value[0].nbytes
    variable.assign(-value)
    np.testing.assert_array_equal(variable.read(), -value)
    assert bytes_read_by(server) - before < value[0].nbytes / 2


def test_shards_of_which_only_some_are_worth_staging_are_read_once(far):
    variable = far.variable("table", LARGE, shards=2)
    with mock.patch.object(far.transport, "_continue_on_a_stream") as second_try:
        np.testing.assert_array_equal(variable.read(), LARGE)
    assert not second_try.called


def test_a_staged_value_is_refused_as_any_other(far):
    variable = far.variable("table", LARGE, shards=2)
    with refused("ALREADY_EXISTS"):
        far.variable("table", LARGE)
    for wrong in (LARGE.astype(np.float32), LARGE.T):
        with refused("INVALID_ARGUMENT"):
            variable.assign(wrong)
    np.testing.assert_array_equal(variable.read(), LARGE)


def test_strings_are_staged_unless_they_must_be_split(far):
    texts = np.array([row.tobytes() for row in LARGE] + [b""], object)
    with watching("upload") as uploads:
        (lengths,) = far.run_op("StringLength", texts)
        variable = far.variable("texts", texts, shards=2)
    assert len(uploads) == 1
    assert lengths.tolist() == [*map(len, texts)]
    assert variable.read().tolist() == texts.tolist()


@pytest.mark.parametrize("step", ["upload", "fetch"])
def test_a_key_is_good_for_one_connection_and_a_spoiled_one_costs_only_time(far, step):
    def spoil(place):
        with socket.create_connection(link.split_address(place.address)) as port:
            port.sendall(place.key)
            assert port.recv(4) == staging.READY
            with socket.create_connection(link.split_address(place.address)) as second:
                second.sendall(place.key)
                with contextlib.suppress(ConnectionResetError):
                    assert second.recv(4) == b""

    with watching(step, spoil) as places:
        check_spread(call_spread(far))
    assert not places


def test_arguments_that_have_not_arrived_are_never_used(far):
    with mock.patch.object(TensorPorts, "upload"):
        check_spread(call_spread(far))


def test_errors_and_deadlines_are_those_of_any_call(far):
    with refused("INVALID_ARGUMENT"):
        far.run_op("Reshape", LARGE, [7])
    total = far.variable("total", np.int32(0))
    function = far.register(
        fnmesh.trace(lambda v, x: v.assign_add(op.Sum(x, [0, 1]))).build(total, LARGE).library
    )
    with refused("INVALID_ARGUMENT", "must be int32"):
        function(total, LARGE.astype(np.float32))
    with refused("DEADLINE_EXCEEDED"):
        function(total, LARGE, timeout=1e-4)
    assert total.read() == 0


def test_the_asyncio_client_stages_too(far):
    async def scenario():
        async with fnmesh.aio.connect(far.address, namespace=far.namespace) as client:
            client.transport.endpoints._found = far.transport.endpoints.current()
            return await asyncio.gather(*(client.run_op("Neg", LARGE + i) for i in range(3)))

    with watching("upload") as uploads:
        for i, (result,) in enumerate(asyncio.run(scenario())):
            np.testing.assert_array_equal(result, -LARGE - i)
    assert len(uploads) == 3


@pytest.mark.parametrize("is_in_reach", [True, False])
def test_a_submitted_call_exchanges_its_tensors_with_the_workers(server, far, is_in_reach):
    if not is_in_reach:
        far.transport.ports._dial = lambda endpoint, place: None
    args = LARGE, LARGE + 1, LARGE, np.int32(2)
    function, before = far.register(spread.build(*args).library), bytes_read_by(server)
    with watching("upload") as uploads, watching("fetch") as fetches:
        check_spread(function.submit(*args).result())
    assert (len(uploads), len(fetches)) == (2, 2)
    assert (bytes_read_by(server) - before < LARGE.nbytes) == is_in_reach


def test_a_submitted_call_stages_its_results_only_if_it_could_run_again_at_any_time(far):
    variable = far.variable("variable", LARGE)
    read, negate = register(far, lambda v: v.read(), variable), register(far, lambda x: -x, LARGE)
    with mock.patch.object(TensorPorts, "fetch", side_effect=ConnectionResetError) as fetch:
        np.testing.assert_array_equal(read.submit(variable).result()[0], LARGE)
        assert not fetch.called
        np.testing.assert_array_equal(negate.submit(LARGE).result()[0], -LARGE)
        assert fetch.called


@pytest.mark.parametrize("fault", [None, ConnectionResetError], ids=["lost later", "broken"])
def test_submitted_calls_keep_their_order_although_a_staged_argument_does_not_arrive(far, fault):
    digits, ones = far.variable("digits", np.int32(0)), np.ones_like(LARGE)
    big, small = (
        register(far, lambda v, x: v.assign(v * 10 + op.Max(x, [0, 1])), digits, x)
        for x in (ones, ones[:1, :1])
    )
    with mock.patch.object(TensorPorts, "upload", side_effect=fault) as upload:
        for digit in (1, 3):
            big.submit(digits, ones * digit)
            small.submit(digits, ones[:1, :1] * (digit + 1))
        assert digits.read() == 1234
    assert upload.called


@pytest.mark.parametrize("is_submitted", [True, False])
def test_a_function_whose_arguments_were_not_staged_is_not_offered_them_at_every_call(far, is_submitted):
    size = register(far, lambda x: op.Size(x), LARGE[:, :2].astype(np.uint8))
    with mock.patch.object(PendingCall, "on_dropped", autospec=True) as second_sends:
        # The coordinator does not stage the arguments of a call that it cannot plan.
        for call in [size.submit(LARGE).result if is_submitted else lambda: size(LARGE) for _ in range(3)]:
            with refused("INVALID_ARGUMENT"):
                call()
    assert second_sends.call_count == 1


def test_a_call_that_is_cancelled_during_its_upload_holds_up_no_other(far):
    total, began, may_go_on = far.variable("total", LARGE), threading.Event(), threading.Event()
    add = register(far, lambda v, x: v.assign_add(x), total, LARGE)
    with watching("upload", lambda place: (began.set(), may_go_on.wait())):
        cancelled, following = add.submit(total, LARGE), add.submit(total, 2 * LARGE)
        assert began.wait(PATIENCE) and cancelled.cancel()
        may_go_on.set()
        following.result()
    np.testing.assert_array_equal(total.read(), 3 * LARGE)


def test_results_that_wait_for_a_slow_client_leave_the_worker_room_for_other_calls():
    limit, kept = 16 * LARGE.nbytes, []
    port = TensorPort(lambda size: size + len(kept) * LARGE.nbytes <= limit)
    for attempt in range(40):
        kept += [result for result in port.keep(attempt, [LARGE]) if result is not LARGE]
    assert 0 < len(kept) * LARGE.nbytes < limit / 2


def test_the_worker_drops_the_results_that_their_client_has_left_without(far):
    with mock.patch.object(TensorPorts, "fetch", side_effect=ConnectionResetError) as fetch:
        far.run_op("Neg", LARGE)
    place = fetch.call_args.args[1]
    far.run_op("Abs", 1, device=place.worker)  # the worker hears of it after it hears of the closed socket
    with socket.create_connection(link.split_address(place.address), PATIENCE) as port:
        port.sendall(place.key)
        assert not select.select([port], [], [], 0.2)[0]


@long_test
def test_a_write_takes_effect_once_although_its_worker_dies_with_the_argument(tmp_path):
    with Server("--state", tmp_path, workers=1) as server, server.connect() as mesh:
        total = on_call_socket(mesh, is_local=False).variable("total", LARGE)
        upload = TensorPorts.upload

        def upload_and_kill(*args):
            upload(*args)
            await_workers(mesh, 1, replacing=server.signal_worker(mesh, 0))

        with mock.patch.object(TensorPorts, "upload", upload_and_kill):
            fnmesh.trace(lambda total, x: total.assign_add(x))(total, LARGE)
        np.testing.assert_array_equal(total.read(), 2 * LARGE)
