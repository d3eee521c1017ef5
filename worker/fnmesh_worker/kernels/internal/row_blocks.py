"""Fills a large variable from a checkpoint, and reads any resource for a checkpoint or a backup."""

import numpy as np

from fnmesh_graph.block_ops import FILL_ROWS, PACK_STATE, READ_ROWS
from fnmesh_protos.transport import wire
from fnmesh_worker import devices
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.registry import Array, State, host_kernel
from fnmesh_worker.values import opaque, rows
from fnmesh_worker.values.filling import Filling


@host_kernel(FILL_ROWS, writes=["resource"])
def fill_rows(state: State, shape: Array, start: Array, block: Array) -> State:
    if not start:
        return Filling.from_parts(shape, block)
    require(isinstance(state, Filling) and state.stop == start, "an earlier block of the variable is missing")
    return Filling.edited(state, block)


@host_kernel(READ_ROWS)
def read_rows(state: State, start: Array, stop: Array) -> Array:
    if isinstance(state, rows.EditedRows) or devices.on_gpu(state):
        return rows.gather(np, state, np.arange(start, min(stop, state.shape[0])))
    return np.asarray(state)[start:stop]


@host_kernel(PACK_STATE)
def pack_state(state: State) -> tuple[Array, Array]:
    layout, buffers, _ = wire.pack([opaque.to_portable(state)])
    return np.frombuffer(layout, np.uint8), np.frombuffer(b"".join(buffers), np.uint8)
