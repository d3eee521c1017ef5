"""What the StableHLO module of an XlaCallModule may hold.

A custom call runs native code that trusts its operands, so only those that are listed here are allowed. The
coordinator looks for others when a function is registered. A worker looks again, with MLIR's own parser.
"""

import re
from collections.abc import Collection, Iterable, Sequence

from fnmesh_graph.attrs import Attrs, as_bytes
from fnmesh_graph.xla import bytecode
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, invalid, unimplemented

VERSIONS = range(4, 11)
_FIRST_WITH_PLATFORMS = 6
_FIRST_WITH_ASSERTIONS = 7

# They give their operands back, and only say where or how those are kept.
ANNOTATIONS = frozenset({
    "Sharding", "LayoutConstraint", "annotate_device_placement", "xla.sdy.FuncResultSharding",
})  # fmt: skip
# The compiler turns these into ordinary operations, and runs no native code for them.
_EXPANDED = frozenset({
    "shape_assertion", "ApproxTopK", "mhlo.topk", "mhlo.erf", "mhlo.tan", "stablehlo.dynamic_top_k",
    "stablehlo.dynamic_approx_top_k", "stablehlo.dynamic_reduce_window",
    "stablehlo.dynamic_rng_bit_generator",
})  # fmt: skip
# A worker checks the shape of each of their operands and results.
LAPACK = re.compile(r"lapack_[sdcz](potrf|getrf|geqrf|orgqr|ungqr|syevd|heevd|gesdd|geev|trsm)_ffi")
# A module for several platforms may hold these, in branches that a CPU never takes.
_FOR_ACCELERATORS = re.compile(
    r"(cu|hip)(solver|sparse|blas)?_\w+|__cudnn.+|tpu_custom_call|AllocateBuffer"
    r"|Eigh|Qr|LuDecomposition|ProductOfElementaryHouseholderReflectors"
)

_OTHER_OPERATIONS = frozenset({
    "builtin.module", "builtin.unrealized_conversion_cast", "func.func", "func.call", "func.return",
    "sdy.mesh", "sdy.sharding_constraint", "sdy.reshard", "sdy.sharding_group",
})  # fmt: skip
# They wait for another device or for the host, or let a tensor claim more elements than it has.
_REFUSED = re.compile(
    r"send|recv|infeed|outfeed|all_\w+|collective_\w+|reduce_scatter|async_\w+|set_dimension_size"
)
_CALL_IN_TEXT = re.compile(r'custom_call\s+@"?([\w.$-]+)|call_target_name\s*=\s*"([^"]*)"')


def platform_index(platforms: Sequence[str]) -> int | None:
    """Returns the first argument of a module for several platforms, which chooses the CPU's branches."""
    if len(platforms) < 2:
        return None
    return platforms.index("CPU") if "CPU" in platforms else 0


def checks_shapes(version: int, disabled_checks: Sequence[str]) -> bool:
    return version >= _FIRST_WITH_ASSERTIONS and "shape_assertions" not in disabled_checks


def check(attrs: Attrs) -> None:
    """Refuses an XlaCallModule that can never run, as far as that shows without MLIR."""
    version, platforms = attrs["version"], attrs["platforms"]
    if version not in VERSIONS:
        raise unimplemented(
            f"version {version} of XlaCallModule is not supported; "
            f"export with a version from {VERSIONS[0]} to {VERSIONS[-1]}"
        )
    if not platforms and version >= _FIRST_WITH_PLATFORMS:
        raise invalid(f"version {version} of XlaCallModule must name its platforms; export the model again")
    if platforms and "CPU" not in platforms and "platform" not in attrs["disabled_checks"]:
        raise unimplemented(
            f"the module was exported only for {', '.join(platforms)}; "
            "add 'cpu' to the native_serialization_platforms of jax2tf"
        )
    if not all(map(dtypes.is_numeric, [*attrs["Tin"], *attrs["Tout"]])):
        raise invalid("a StableHLO module takes and gives only numbers; convert the other tensors outside it")
    check_operations(_operations(attrs["module"]), has_other_platforms=len(platforms) > 1)


def _operations(module: str) -> Collection[bytecode.Operation]:
    data = as_bytes(module)
    if not data.startswith(bytecode.MAGIC):
        if b"\0" in data or b"func" not in data:
            raise malformed("it is neither MLIR bytecode nor text")
        return {bytecode.Operation("stablehlo.custom_call", a or b) for a, b in _CALL_IN_TEXT.findall(module)}
    try:
        return bytecode.operations(data) if bytecode.version(data) <= bytecode.LATEST_VERSION else ()
    except bytecode.BytecodeError as error:
        raise malformed(str(error)) from None


def check_operations(operations: Iterable[bytecode.Operation], has_other_platforms: bool) -> None:
    refused = set()
    for name, target in operations:
        dialect, _, own = re.sub(r"_v\d+$", "", name).partition(".")
        if dialect not in ("vhlo", "stablehlo", "chlo"):
            refused |= {f"the operation {name}"} if name not in _OTHER_OPERATIONS else set()
        elif _REFUSED.fullmatch(own):
            refused.add(f"the operation {own}")
        elif own == "custom_call" and not _is_allowed(target, has_other_platforms):
            refused.add(f"the custom call {target!r}")
    if refused:
        raise unimplemented(
            f"the StableHLO module holds {', '.join(sorted(refused)[:10])}, which a worker does not run; "
            "export it for one CPU, without callbacks or kernels of its own"
        )


def _is_allowed(target: str, has_other_platforms: bool) -> bool:
    if target in ANNOTATIONS or target in _EXPANDED or LAPACK.fullmatch(target):
        return True
    return has_other_platforms and bool(_FOR_ACCELERATORS.fullmatch(target))


def malformed(cause: str) -> Error:
    return invalid(f"the StableHLO module is malformed: {cause}; export the model again")
