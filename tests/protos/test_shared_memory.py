import os
import subprocess
import sys
import threading

import numpy as np

from fnmesh_protos.transport import shared_memory
from fnmesh_protos.transport.chunks import Assembler, Packer
from tests.functions import fails


def test_a_segment_is_lent_until_its_last_view_is_dropped_and_then_used_again():
    pool, released = shared_memory.Pool(), threading.Event()
    segment = pool.take(5000)
    segment.bytes[:3] = [1, 2, 3]
    view = shared_memory.attach(segment.reference, 5000, released.set)[:3].reshape(1, 3)
    assert (view.tolist(), view.flags.writeable, released.is_set()) == ([[1, 2, 3]], False, False)
    assert shared_memory.is_borrowed(view)
    assert not shared_memory.is_borrowed(view.copy())
    del view
    assert released.is_set()
    pool.give_back(segment)
    assert pool.take(4000) is segment


def test_a_pool_lends_only_so_much():
    pool = shared_memory.Pool()
    assert pool.take(shared_memory.MAX_BYTES + 1) is None
    taken = [pool.take(1) for _ in range(100)]
    assert taken[0] is not None
    assert taken[-1] is None
    del taken
    assert pool.take(1) is not None


def test_a_forked_child_has_segments_of_its_own():
    program = """
import os
from fnmesh_protos.transport.shared_memory import POOL
POOL.give_back(segment := POOL.take(5000))
if not os.fork():
    print(POOL.take(5000).reference != segment.reference, flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


def test_a_reference_opens_nothing_but_a_segment():
    with open(__file__, "rb") as file:
        for reference in (shared_memory.REFERENCE.pack(os.getpid(), file.fileno(), 0), b"short"):
            with fails("INVALID_ARGUMENT", "shared memory"):
                shared_memory.attach(reference, 1)


def test_a_borrowed_tensor_can_be_passed_on_by_reference():
    packer, array = Packer(shares_memory=True), np.arange(500_000).reshape(-1, 5)
    borrowed = Assembler([packer.value(array)], shares_memory=True).tensors()[0]
    np.testing.assert_array_equal(
        shared_memory.from_reference(*shared_memory.by_reference(borrowed).parts), array
    )
    for other in (array, borrowed[1:], borrowed.T):
        assert shared_memory.by_reference(other) is other


def test_only_a_local_connection_takes_shared_tensors():
    packer, array = Packer(shares_memory=True), np.arange(500_000)
    values = [packer.value(array)]
    assert list(packer.chunks()) == []
    np.testing.assert_array_equal(Assembler(values, shares_memory=True).tensors()[0], array)
    with fails("INVALID_ARGUMENT", "no tensors in shared memory"):
        Assembler(values)
