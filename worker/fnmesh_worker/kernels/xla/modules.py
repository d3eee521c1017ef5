"""XlaCallModule, which holds a whole function from JAX as a StableHLO module."""

import functools
from dataclasses import replace

from fnmesh_graph.attrs import as_bytes
from fnmesh_graph.xla import modules
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_worker import inline_budget
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.kernels.registry import Array, xla_kernel
from fnmesh_worker.stablehlo import calling, sandbox
from fnmesh_worker.stablehlo.messages import Request

# A piece may be traced several times. A module that holds weights is too large to keep for that.
_LARGEST_KEPT = 1 << 20
_prepare_once = functools.lru_cache(32)(sandbox.prepare)


# The module itself says what shapes it gives, where it has tokens, and how it is sharded.
@xla_kernel("XlaCallModule", ignores=["Sout", "has_token_input_output", "use_shardy_partitioner"])
def call_module(
    args: list[Array],
    *,
    module: str,
    version: int,
    platforms: tuple[str, ...],
    disabled_checks: tuple[str, ...],
    Tout: tuple[DType, ...],
) -> list[Array]:
    inline_budget.require()
    request = Request(
        tuple(x.shape for x in args),
        tuple(dtypes.to_enum(x.dtype) for x in args),
        tuple(map(dtypes.to_enum, Tout)),
        modules.platform_index(platforms),
        modules.checks_shapes(version, disabled_checks),
    )
    prepare = _prepare_once if len(module) <= _LARGEST_KEPT else sandbox.prepare
    prepared, device = prepare(request, as_bytes(module)), DEVICE.get()
    return calling.call(replace(prepared, forbids_tf32=device.is_gpu and not device.uses_tf32), args)
