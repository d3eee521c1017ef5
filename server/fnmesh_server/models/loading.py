"""Turns the files of a SavedModel into a model that is ready to be called, but not yet published."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from fnmesh_graph.graph_defs import RestoreStep
from fnmesh_graph.library import Entry, Library, check_ops
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_protos.v1.mesh_pb2 import LoadEvent, Outline
from fnmesh_server import sources
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.models.calls import preparing_call
from fnmesh_server.models.model import Model
from fnmesh_server.placement.partitioning import Newcomers, spread
from fnmesh_server.tasks import on_thread
from fnmesh_server.variables.staging import Staging
from fnmesh_storage import model_functions
from fnmesh_storage.bundle import BundleReader
from fnmesh_storage.bundle.slices import TensorSlice, select
from fnmesh_storage.model_functions import ModelFunctions
from fnmesh_storage.saved_model import SavedModel

_REPORT_SECONDS = 0.1


class Progress:
    def __init__(self, send: Callable[[LoadEvent], Awaitable[None]]) -> None:
        self.total = 0
        self._done = 0
        self._send = send
        self._due = 0.0

    async def advance(self, size: int) -> None:
        self._done += size
        if self._done == self.total or time.monotonic() >= self._due:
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


async def set_up(
    coordinator: Coordinator,
    saved: SavedModel,
    functions: ModelFunctions,
    model: Model,
    staging: Staging,
    progress: Progress,
) -> None:
    """Checks the model's ops, restores its variables, and runs its init op."""
    restores, unused = await on_thread(_plan_restores, functions, saved.variables)
    # A restore that only assigns a tensor is done without its function.
    needed = replace(functions, restores=[restore.step for restore in restores if not restore.is_assignment])
    library = await on_thread(_checked_library, needed, coordinator.has_kernel)
    progress.total = sum(restore.size for restore in restores) + sum(tensor.size for tensor in unused)
    try:
        homes = await _homes(coordinator, saved, model, restores)
        await progress.advance(0)
        async with _planning_meanwhile(coordinator, model, homes):
            for restore, home in zip(restores, homes):
                await _restore(restore, library, staging, home)
            for tensor in unused:
                await _verify(tensor, progress)
            await staging.finish()
        if functions.init is not None:
            contents = [tensors.strings([await on_thread(asset.read)], ()) for asset in functions.assets]
            size = sum(len(content.item()) for content in contents)
            # Tables go beside the variables, unless their files alone would not fit there.
            room = coordinator.rooms.free()
            home = homes[-1] if homes and room.get(homes[-1], 0) > size else max(room, key=room.__getitem__)
            await staging.start(
                sources.function(library, model_functions.INIT_FUNCTION, {}), contents, home, 0
            )
            await staging.finish()
    finally:
        forget_plans(coordinator, library)


def _checked_library(functions: ModelFunctions, has_kernel: Callable[[str], bool]) -> Library:
    """Only the ops are checked here. Planning reads each function, and finds whatever else is wrong."""
    everything = functions.everything().function
    library = Library({definition.signature.name: Entry(definition) for definition in everything})
    check_ops(everything, library.find, has_kernel)
    return library


async def _restore(restore: _Restore, library: Library, staging: Staging, home: str) -> None:
    if restore.is_assignment:
        await staging.store(restore.step.resource, restore.tensors[0], home)
    else:
        values = [await on_thread(tensor.read) for tensor in restore.tensors]
        await staging.start(sources.function(library, restore.step.name, {}), values, home, restore.size)


@contextlib.asynccontextmanager
async def _planning_meanwhile(
    coordinator: Coordinator, model: Model, homes: Sequence[str]
) -> AsyncIterator[None]:
    """With all variables on one worker, their sizes do not matter to a plan, so it need not wait for them."""

    async def plan() -> None:
        with contextlib.suppress(Error):  # it is raised again when the signature is prepared
            await coordinator.plan(preparing_call(model, model.main_signature, homes[0]))

    tasks = [asyncio.create_task(plan())] if len(set(homes)) == 1 else []
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _homes(
    coordinator: Coordinator, saved: SavedModel, model: Model, restores: Sequence[_Restore]
) -> list[str]:
    """If the model must be spread, the cuts suit its main signature."""
    sizes: Counter[str] = Counter()
    outlines = {}
    for restore in restores:
        sizes[restore.step.resource] += restore.size
        for tensor in restore.tensors[: restore.is_assignment]:
            outlines[restore.step.resource] = Outline(dtype=dtypes.to_enum(tensor.dtype), shape=tensor.shape)
    new = Newcomers(f"the model in {saved.folder.label}", sizes, outlines)
    room = coordinator.rooms.free()
    fits_one = model.only_reads and sizes.total() <= max(room.values(), default=-1)
    homes = await spread(
        coordinator, new, room, None if fits_one else preparing_call(model, model.main_signature)
    )
    return [homes[restore.step.resource] for restore in restores]


def forget_plans(coordinator: Coordinator, library: Library) -> None:
    for entry in library.entries.values():
        coordinator.planner.forget(entry.identity)


async def _verify(tensor: TensorSlice, progress: Progress) -> None:
    """Serving does not need this tensor, but if it is corrupt the copy cannot be trusted."""
    blocks = await on_thread(tensor.blocks)
    block: Tensor | None = await on_thread(next, blocks, None)
    while block is not None:
        block = await on_thread(next, blocks, None)
    await progress.advance(tensor.size)


def _plan_restores(
    functions: ModelFunctions, reader: BundleReader | None
) -> tuple[list[_Restore], list[TensorSlice]]:
    """What to restore, and the checkpoint's other tensors."""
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
    nodes = [node for node in step.library.function[-1].node_def if node.op not in ("Identity", "NoOp")]
    if len(saved) != 1 or sorted(node.op for node in nodes) != ["AssignVariableOp", "VarHandleOp"]:
        return False
    (tensor,), (handle,) = saved, (node for node in nodes if node.op == "VarHandleOp")
    # In old graphs, an empty shape may be an unknown one.
    declared = tensors.shape_from_proto(handle.attr["shape"].shape) if "shape" in handle.attr else None
    if declared and not tensors.fits(tensor.shape, declared):
        raise invalid(
            f"tensor {tensor.key!r} of {tensor.reader.label} has shape {describe_shape(tensor.shape)}, "
            f"but the model's variable has {describe_shape(declared)}; "
            "use the checkpoint that was saved with this model"
        )
    return True
