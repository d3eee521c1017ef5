"""Turns the files of a SavedModel into a model that is ready to be called, but not yet published."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fnmesh_graph.graph_defs import RestoreStep
from fnmesh_graph.library import Entry, Kernels, Library, check_ops
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1 import journal_pb2
from fnmesh_protos.v1.mesh_pb2 import LoadEvent, Outline
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.planning import sources
from fnmesh_server.planning.capacity import Capacity
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.model import Model, ModelSignature, Replica
from fnmesh_server.state.resources import ResourceKey, Scope
from fnmesh_server.tasks import on_thread
from fnmesh_server.transactions.operations import CallSignature, Goal, Request
from fnmesh_server.workflows.partitioning import UnplacedVariables, spread
from fnmesh_server.workflows.staging import Staging
from fnmesh_storage import model_functions
from fnmesh_storage.bundle import BundleReader
from fnmesh_storage.bundle.slices import TensorSlice, select
from fnmesh_storage.model_functions import ModelFunctions
from fnmesh_storage.saved_model import SavedModel

_REPORT_SECONDS = 0.1
_GROUP_BYTES = 4 << 20


class Progress:
    def __init__(self, send: Callable[[LoadEvent], Awaitable[None]] | None = None) -> None:
        self.total = 0
        self._done = 0
        self._send = send
        self._due = 0.0

    async def advance(self, size: int) -> None:
        self._done += size
        if self._send is not None and (self._done == self.total or time.monotonic() >= self._due):
            self._due = time.monotonic() + _REPORT_SECONDS
            await self._send(
                LoadEvent(progress=LoadEvent.Progress(done_bytes=self._done, total_bytes=self.total))
            )


@dataclass(frozen=True)
class _Restore:
    step: RestoreStep
    tensors: Sequence[TensorSlice]
    is_assignment: bool  # then the tensor can go straight to the variable, in blocks

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)


class ModelLoader:
    def __init__(self, coordinator: Coordinator, catalog: Catalog, membership: Membership) -> None:
        self._coordinator = coordinator
        self._catalog = catalog
        self._membership = membership
        self._capacity = Capacity(catalog, membership)

    async def cut(
        self, saved: SavedModel, record: journal_pb2.Model, scope: Scope
    ) -> tuple[Model, ModelFunctions]:
        """Completes a record with the signatures that can run, and returns a model with one empty replica."""
        check = functools.partial(_checked_library, kernels=self._membership.fixed_attrs)
        functions = await on_thread(model_functions.cut_model, saved, check)
        record.library.CopyFrom(functions.serving)
        for key, definition in saved.meta_graph.signature_def.items():
            can_run = key in saved.signatures and key not in functions.refusals
            (record.signatures if can_run else record.other_signatures)[key].CopyFrom(definition)
        for key, error in functions.refusals.items():
            record.refusals[key].CopyFrom(rpc.to_failure(error))
        room = self._capacity.free()
        return await on_thread(Model, record, [Replica(scope, max(room, key=room.__getitem__))]), functions

    async def set_up(
        self, saved: SavedModel, functions: ModelFunctions, model: Model, staging: Staging, progress: Progress
    ) -> None:
        """Restores the variables of a model's one replica, and runs its init op."""
        restores, unused = await on_thread(_plan_restores, functions, saved.variables)
        # A restore that only assigns a tensor is done without its function.
        steps = [item.step for item in restores if not item.is_assignment]
        needed = replace(functions, serving=FunctionDefLibrary(), restores=steps)
        library = await on_thread(lambda: _checked_library(needed.everything(), self._membership.fixed_attrs))
        progress.total = sum(item.size for item in restores) + sum(tensor.size for tensor in unused)
        try:
            homes = await self._homes(saved, model, restores)
            await progress.advance(0)
            async with self._planning_meanwhile(model, homes):
                for group in _groups(zip(restores, homes)):
                    await _restore(group, library, staging)
                for tensor in unused:
                    await _verify(tensor, progress)
                await staging.finish()
            if functions.init is not None:
                contents = [tensors.strings([await on_thread(asset.read)], ()) for asset in functions.assets]
                size = sum(len(content.item()) for content in contents)
                # Tables go beside the variables, unless their files alone would not fit there.
                room = self._capacity.free()
                home = (
                    homes[-1] if homes and room.get(homes[-1], 0) > size else max(room, key=room.__getitem__)
                )
                await staging.start(
                    sources.function(library, model_functions.INIT_FUNCTION, {}), contents, home, 0
                )
                await staging.finish()
        finally:
            self._coordinator.forget_plans(library)

    @contextlib.asynccontextmanager
    async def _planning_meanwhile(self, model: Model, homes: Sequence[str]) -> AsyncIterator[None]:
        """Plans and installs the model while its weights travel. An error comes up again at its warm-up."""
        call = without_inputs(model, model.main_signature)._replace(home=homes[0] if homes else "")
        planning = self._coordinator.start(
            Request(call, goal=Goal.INSTALL if len(set(homes)) < 2 else Goal.PROGRAM)
        )
        try:
            yield
        finally:
            planning.cancel()

    async def _homes(self, saved: SavedModel, model: Model, restores: Sequence[_Restore]) -> list[str]:
        """Chooses a worker for each variable. A model that is spread is cut to suit its main signature."""
        sizes: Counter[str] = Counter()
        outlines = {}
        for restore in restores:
            sizes[restore.step.resource] += restore.size
            for tensor in restore.tensors[: restore.is_assignment]:
                outlines[restore.step.resource] = Outline(
                    dtype=dtypes.to_enum(tensor.dtype), shape=tensor.shape
                )
        new = UnplacedVariables(f"the model in {saved.folder.label}", sizes, outlines)
        room = self._capacity.free()
        fits_one = model.only_reads and sizes.total() <= max(room.values(), default=-1)
        use = None if fits_one else without_inputs(model, model.main_signature)
        homes = await spread(self._coordinator, self._catalog, new, room, use)
        return [homes[restore.step.resource] for restore in restores]


def without_inputs(model: Model, signature: ModelSignature, replica: Replica | None = None) -> CallSignature:
    """Returns a call of a signature that can be planned or prepared, but not run."""
    return CallSignature(model, replica or model.replicas[0], signature, [None] * len(signature.inputs))


def _checked_library(functions: FunctionDefLibrary, kernels: Kernels) -> Library:
    """Returns some of the model's functions as a library.

    Only the nodes are checked here. Planning reads each function, and finds whatever else is wrong.
    """
    everything = functions.function
    library = Library({definition.signature.name: Entry(definition) for definition in everything})
    check_ops(everything, library.find, kernels)
    return library


def _groups(restores: Iterable[tuple[_Restore, str]]) -> Iterator[list[tuple[_Restore, str]]]:
    """Gathers small restores, each with its worker. A trip to a thread takes longer than reading one."""
    group: list[tuple[_Restore, str]] = []
    size = 0
    for restore, home in restores:
        if group and size + restore.size > _GROUP_BYTES:
            yield group
            group, size = [], 0
        group.append((restore, home))
        size += restore.size
    if group:
        yield group


async def _restore(group: Sequence[tuple[_Restore, str]], library: Library, staging: Staging) -> None:
    restore, home = group[0]
    if restore.is_assignment and len(group) == 1:
        await staging.store(ResourceKey(staging.scope, restore.step.resource), restore.tensors[0], home)
        return
    contents = await on_thread(lambda: [[tensor.read() for tensor in own.tensors] for own, _ in group])
    for (restore, home), values in zip(group, contents):
        if restore.is_assignment:
            await staging.assign(
                ResourceKey(staging.scope, restore.step.resource), values[0], home, restore.size
            )
        else:
            await staging.start(sources.function(library, restore.step.name, {}), values, home, restore.size)


async def _verify(tensor: TensorSlice, progress: Progress) -> None:
    """Reads a tensor to check it.

    Serving does not need this tensor, but if it is corrupt the copy cannot be trusted.
    """
    blocks = await on_thread(tensor.blocks)
    block: Tensor | None = await on_thread(next, blocks, None)
    while block is not None:
        block = await on_thread(next, blocks, None)
    await progress.advance(tensor.size)


def _plan_restores(
    functions: ModelFunctions, reader: BundleReader | None
) -> tuple[list[_Restore], list[TensorSlice]]:
    """Returns what to restore, and the checkpoint's other tensors."""
    if reader is None:
        return [], []
    restores = []
    for step in functions.restores:
        saved = [select(reader, item.key, item.slice_spec, item.dtype) for item in step.tensors]
        restores.append(_Restore(step, saved, _is_assignment(step, saved)))
    used = {tensor.key for restore in restores for tensor in restore.tensors}
    others = (key for key, entry in reader.entries.items() if key not in used and entry.is_readable)
    return restores, [select(reader, key) for key in others]


def _is_assignment(step: RestoreStep, saved: Sequence[TensorSlice]) -> bool:
    if (handle := step.assigned_handle()) is None:
        return False
    (tensor,) = saved
    # In old graphs, an empty shape may be an unknown one.
    declared = tensors.shape_from_proto(handle["shape"].shape) if "shape" in handle else None
    if declared and not tensors.fits(tensor.shape, declared):
        raise invalid(
            f"tensor {tensor.key!r} of {tensor.reader.label} has shape {describe_shape(tensor.shape)}, "
            f"but the model's variable has {describe_shape(declared)}; "
            "use the checkpoint that was saved with this model"
        )
    return True
