"""The hidden state of TensorFlow's stateful random ops.

A node with seeds goes through one sequence of numbers, a part at each run. Its position belongs to the plan
and to no transaction, so a function that draws numbers and only reads is still a reader.
"""

import threading

import numpy as np

from fnmesh_graph.graph import Graph
from fnmesh_worker import inline_budget
from fnmesh_worker.kernels.checks import fresh_seed
from fnmesh_worker.kernels.random.philox import Stream
from fnmesh_worker.kernels.registry import KERNELS, SEQUENCE, Xp

SEEDS = ("seed", "seed2")
# A sequence moves on by this many blocks for each number, however few it used.
BLOCKS_PER_OUTPUT = 256


class SeededSequence:
    def __init__(self, seed: int, seed2: int) -> None:
        self._key, self._high = np.array([seed, seed2], np.int64).view(np.uint64)
        self._position = 0
        self._lock = threading.Lock()

    def take(self, blocks: int) -> Stream:
        """Returns the stream from the present position, and moves that on."""
        inline_budget.require()  # a stage that is stopped inline runs again, and would draw twice
        with self._lock:
            start, self._position = self._position, self._position + blocks
        return Stream(np, self._key, np.uint64(start % 2**64), self._high)


def next_stream(xp: Xp, sequence: SeededSequence | None, blocks: int) -> Stream:
    """Returns the next part of a node's sequence, or for a node without seeds, numbers that never repeat."""
    if sequence is not None:
        return sequence.take(blocks)
    key, high = xp.asarray(fresh_seed())
    return Stream(xp, key, xp.uint64(0), high)


def attach(graph: Graph) -> None:
    """Gives each node that has seeds its sequence. As in TensorFlow, one that must be compiled gets none."""
    for node in graph.walk():
        is_drawn = node.op in KERNELS and SEQUENCE in KERNELS[node.op].attrs and not node.must_compile
        if is_drawn and any(seeds := [node.attrs.get(name, 0) for name in SEEDS]):
            assert isinstance(node.attrs, dict)
            node.attrs[SEQUENCE] = SeededSequence(*seeds)
