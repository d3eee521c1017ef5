"""XLA's factorizations. XLA iterates until it reaches a given precision, and these always give the best."""

from fnmesh_protos import dtypes
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.linalg import factorizations
from fnmesh_worker.kernels.registry import Array, Xp, kernel


@kernel("XlaSvd", ignores=["max_iter", "epsilon", "precision_config"])
def svd(xp: Xp, x: Array) -> tuple[Array, ...]:
    if not dtypes.is_float(x.dtype):
        raise invalid(f"XlaSvd cannot factor {dtypes.name(x.dtype)} matrices; give it real floats")
    return factorizations.svd(xp, x, compute_uv=True, full_matrices=True)


@kernel("XlaSelfAdjointEig", ignores=["max_iter", "epsilon"])
def eigh(xp: Xp, x: Array, *, lower: bool) -> tuple[Array, Array]:
    if not dtypes.is_float(x.dtype) and x.dtype.kind != "c":
        raise invalid(f"XlaSelfAdjointEig cannot factor {dtypes.name(x.dtype)} matrices; cast them to floats")
    x = factorizations.matrices(x)
    return factorizations.eigh(xp, x if lower else x.mT.conj(), compute_v=True)
