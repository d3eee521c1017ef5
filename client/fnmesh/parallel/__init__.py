"""Runs one function on many devices at once. See `docs/parallel.md`."""

from fnmesh.parallel.collectives import all_gather, all_reduce, broadcast
from fnmesh.parallel.device import ParallelDevice
from fnmesh.parallel.values import PackedTensor, PackedVariable

__all__ = ["PackedTensor", "PackedVariable", "ParallelDevice", "all_gather", "all_reduce", "broadcast"]
