"""Compiles functions with XLA, into a bounded cache."""

import logging
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar, cast

import jax
import numpy as np
from grpc import StatusCode
from jax.extend.core import Jaxpr, subjaxprs

from fnmesh_graph.graph import Graph
from fnmesh_protos import buffers
from fnmesh_protos.errors import Error, exhausted
from fnmesh_worker import disk_cache, inline_budget, jax_internals
from fnmesh_worker.counters import TOTALS
from fnmesh_worker.devices import DEVICE, HOST
from fnmesh_worker.execution.routine import CONTROL
from fnmesh_worker.kernels.checks import UntraceableError
from fnmesh_worker.memory import budget
from fnmesh_worker.profile import summary
from fnmesh_worker.stablehlo import calling

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_VARIANTS = 32  # of one piece or loop
MAX_COMPILED = 512  # in the whole worker
_NEGLIGIBLE_BYTES = 32 << 20
# XLA's older emitters compile in half the time. Their code is slower only for large tensors, and for
# scatters, of which they make a loop. JAX 0.11 no longer has them.
QUICK_COMPILATION: dict[str, str | bool] = (
    {"xla_cpu_use_fusion_emitters": False} if jax_internals.VERSION == "0.10" else {}
)
_SMALL_ELEMENTS, _FEW_INDICES = 1 << 20, 1 << 12
# A scan shows that depthwise filters are trained. From this size, the older emitters take twice as long.
_SMALL_SCAN_ELEMENTS = 1 << 17


@dataclass
class _Entry:
    made: tuple[Any, ...] = ()  # holds the result once there is one, which may be None
    making: threading.Lock = field(default_factory=threading.Lock)


class CompileCache:
    """What has been compiled for one piece or loop, by shapes. It is freed with its owner."""

    _lock = threading.RLock()
    # Every entry of the worker, least recently used first.
    _uses: ClassVar[OrderedDict[tuple[int, Hashable], "weakref.ref[CompileCache]"]] = OrderedDict()

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        weakref.finalize(self, CompileCache._forget, id(self), self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Callers that want the same variant share one compilation."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or not entry.made:
                inline_budget.require()
            if entry is None:
                entry = self._add(key)
            else:
                self._entries.move_to_end(key)
                self._uses.move_to_end((id(self), key))
        if not entry.made:
            with entry.making:  # if its first maker fails, the next tries
                try:
                    entry.made = entry.made or (make(),)
                except BaseException:
                    self._drop(key)
                    raise
        result: T = entry.made[0]
        return result

    def _add(self, key: Hashable) -> _Entry:
        if len(self._entries) >= MAX_VARIANTS:
            self._drop(next(iter(self._entries)))
        if len(self._uses) >= MAX_COMPILED:
            (_, oldest), owner = self._uses.popitem(last=False)
            if (variants := owner()) is not None:
                variants._drop(oldest)
        self._entries[key] = _Entry()
        self._uses[id(self), key] = weakref.ref(self)
        return self._entries[key]

    def _drop(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)
            self._uses.pop((id(self), key), None)

    @classmethod
    def _forget(cls, owner: int, entries: OrderedDict[Hashable, Any]) -> None:
        with cls._lock:
            for key in entries:
                cls._uses.pop((owner, key), None)


def compile_function(
    graph: Graph, function: Callable[..., Any], *args: Any, may_use_cpu: bool = True
) -> Callable[..., Any]:
    """Compiles a graph's function for the running stage's device, and for the shapes of `args`.

    What a GPU refuses is compiled for the CPU if that `may_use_cpu`, and is otherwise untraceable.
    """
    control, device = CONTROL.get(), DEVICE.get()
    began, hits = time.perf_counter(), disk_cache.HITS.count
    # Where the examples happen to lie must not alter the code, or its key on disk.
    outlines = jax.tree.map(lambda value: jax.ShapeDtypeStruct(value.shape, value.dtype), args)
    compiled = (
        _compile_for_gpu(graph, function, outlines, may_use_cpu)
        if device.is_gpu
        else _compile(function, outlines)
    )
    from_disk = disk_cache.HITS.count > hits
    TOTALS.count_compile(time.perf_counter() - began, from_disk)
    if control.profile:
        name = f"{'load the code for' if from_disk else 'compile'} {summary(graph)}"
        control.profile.add("compile", name, began, device.name)
    return compiled


def _compile(function: Callable[..., Any], outlines: Any) -> Callable[..., Any]:
    """Refuses code that needs more memory than the worker has. Each run first reserves what it needs."""
    control = CONTROL.get()
    traced = jax.jit(function).trace(*outlines)
    lowered = traced.lower()
    control.check()
    is_small = not DEVICE.get().is_gpu and _is_small(traced.jaxpr.jaxpr)
    executable = lowered.compile(QUICK_COMPILATION) if is_small else lowered.compile()
    memory = executable.memory_analysis()
    needed = memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else 0
    if 0 < control.memory_limit < needed:
        raise too_large(needed, control.memory_limit)
    if DEVICE.get().is_gpu:
        return cast(Callable[..., Any], executable)
    # XLA copies an argument that NumPy holds, unless it happens to be aligned.
    may_copy_much = memory is not None and memory.argument_size_in_bytes > _NEGLIGIBLE_BYTES

    def run(*args: Any) -> Any:
        copied = (
            (leaf.nbytes for leaf in jax.tree.leaves(args) if _is_unaligned(leaf)) if may_copy_much else ()
        )
        budget.reserve(needed + sum(copied))
        return executable(*args)

    return run


def _is_small(jaxpr: Jaxpr) -> bool:
    for equation in jaxpr.eqns:
        if equation.primitive is calling.PRIMITIVE:  # its sizes, loops and scatters cannot be seen
            return False
        sizes = [getattr(value.aval, "size", 0) for value in (*equation.invars, *equation.outvars)]
        most = _SMALL_SCAN_ELEMENTS if equation.primitive.name == "scan" else _SMALL_ELEMENTS
        if max(sizes, default=0) > most or (
            equation.primitive.name.startswith("scatter") and sizes[1] > _FEW_INDICES
        ):
            return False
    return all(map(_is_small, subjaxprs(jaxpr)))


def _is_unaligned(value: Any) -> bool:
    return type(value) is np.ndarray and not (
        value.flags.c_contiguous and value.ctypes.data % buffers.ALIGNMENT == 0
    )


def _compile_for_gpu(
    graph: Graph, function: Callable[..., Any], outlines: Any, may_use_cpu: bool
) -> Callable[..., Any]:
    """Compiles a function for a GPU. A GPU reports its errors only to who waits for it, and they must come
    before the call is done.
    """
    try:
        on_gpu = _compile(function, outlines)
    except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
        # JAX has some of its linear algebra only for the CPU, and XLA its convolutions of integers.
        if not (isinstance(error, NotImplementedError) or str(error).startswith("UNIMPLEMENTED")):
            raise
        if not may_use_cpu:
            raise UntraceableError(str(error)) from None
        log.warning(
            "a GPU cannot run %s, so the CPU does: %s", summary(graph), " ".join(str(error).split())[:200]
        )
        with HOST.as_default():
            on_cpu = _compile(function, outlines)
        return lambda *args: jax.device_get(on_cpu(*jax.device_get(args)))
    return lambda *args: jax.block_until_ready(on_gpu(*args))


def unless_untraceable(trace: Callable[[], T]) -> T | None:
    """Traces or compiles something, and returns None if it cannot be traced.

    The host then finds out whether that was the program's fault.
    """
    try:
        return trace()
    except (UntraceableError, TypeError, ValueError):
        return None
    except Error as error:
        if error.code in (StatusCode.CANCELLED, StatusCode.RESOURCE_EXHAUSTED):
            raise
        return None


def too_large(needed: int, limit: int) -> Error:
    return exhausted(
        f"the computation needs {needed:,} bytes, and the worker's limit is {limit:,}; "
        "use smaller batches, or raise --memory"
    )
