"""Tridiagonal and banded matrices, stored as their diagonals. The solvers take time linear in the size."""

import jax
import jax.numpy as jnp
import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.linalg.factorizations import broadcast_batches, matrices
from fnmesh_worker.kernels.registry import Array, Xp, kernel, xla_kernel


@kernel("TridiagonalMatMul")
def tridiagonal_matmul(xp: Xp, above: Array, diagonal: Array, below: Array, rhs: Array) -> Array:
    shape = (*matrices(rhs).shape[:-2], 1, rhs.shape[-2])
    if not above.shape == diagonal.shape == below.shape == shape:
        raise invalid(f"each diagonal must have shape {list(shape)} to multiply shape {list(rhs.shape)}")
    zeros = xp.zeros_like(rhs[..., :1, :])
    from_next = xp.concatenate([above.mT[..., :-1, :] * rhs[..., 1:, :], zeros], -2)
    from_previous = xp.concatenate([zeros, below.mT[..., 1:, :] * rhs[..., :-1, :]], -2)
    return diagonal.mT * rhs + from_next + from_previous


def _substitute(bands: Array, rhs: Array) -> Array:
    """Solves lower triangular systems, in which `bands[..., k, i]` multiplies unknown i - k in row i."""

    def solve_row(recent: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        coefficients, target = row
        known = (coefficients[..., 1:, None] * recent).sum(-2)
        unknown = (target - known) / coefficients[..., :1]
        return jnp.concatenate([unknown[..., None, :], recent], -2)[..., :-1, :], unknown

    count, size = bands.shape[-2:]
    bands = jnp.where(jnp.arange(count)[:, None] <= jnp.arange(size), bands, 0)
    start = jnp.zeros((*rhs.shape[:-2], count - 1, rhs.shape[-1]), rhs.dtype)
    _, solution = jax.lax.scan(solve_row, start, (jnp.moveaxis(bands, -1, 0), jnp.moveaxis(rhs, -2, 0)))
    return jnp.moveaxis(solution, 0, -2)


def _substitute_upward(bands: Array, rhs: Array) -> Array:
    """Solves upper triangular systems, in which `bands[..., k, i]` multiplies unknown i + k in row i."""
    return _substitute(bands[..., ::-1], rhs[..., ::-1, :])[..., ::-1, :]


@xla_kernel("BandedTriangularSolve")
def banded_triangular_solve(bands: Array, rhs: Array, *, lower: bool, adjoint: bool) -> Array:
    bands, rhs = broadcast_batches(jnp, bands, rhs)
    if not bands.size or not rhs.size:
        raise invalid(f"bands and rhs must not be empty; their shapes are {bands.shape} and {rhs.shape}")
    bands = bands if lower else bands[..., ::-1, :]
    require(bands[..., 0, :] != 0, "Input matrix is not invertible: its diagonal has a zero")
    if adjoint:
        count, size = bands.shape[-2:]
        distances = jnp.arange(count)[:, None]
        bands = bands[..., distances, (jnp.arange(size) + (distances if lower else -distances)) % size].conj()
    return (_substitute if lower != adjoint else _substitute_upward)(bands, rhs)


def _eliminate(diagonals: Array, rhs: Array, pivoting: bool) -> tuple[Array, Array]:
    """Runs Gaussian elimination, and returns three upper bands and their right-hand sides."""

    def advance(row: Array) -> Array:
        return jnp.concatenate([row[..., 1:3], jnp.zeros_like(row[..., :1]), row[..., 3:]], -1)

    def eliminate(current: Array, following: Array) -> tuple[Array, Array]:
        swap = pivoting & (abs(following[..., :1]) > abs(current[..., :1]))
        pivot, other = jnp.where(swap, following, current), jnp.where(swap, current, following)
        factor = other[..., :1] / jnp.where(pivot[..., :1] == 0, 1, pivot[..., :1])
        return advance(other - factor * pivot), pivot

    # A row is three coefficients, from the column being eliminated onward, and then its right-hand sides.
    rows = jnp.concatenate([diagonals.at[..., 0, -1].set(0)[..., ::-1, :].mT, rhs], -1)
    rows = jnp.moveaxis(rows, -2, 0)
    last, finished = jax.lax.scan(eliminate, advance(rows[0]), rows[1:])
    rows = jnp.moveaxis(jnp.concatenate([finished, last[None]]), 0, -2)
    return rows[..., :3].mT, rows[..., 3:]


@xla_kernel("TridiagonalSolve")
def tridiagonal_solve(
    diagonals: Array, rhs: Array, *, partial_pivoting: bool, perturb_singular: bool
) -> Array:
    """Solves tridiagonal systems. A singular matrix gives NaN, unless its zero pivots are to be perturbed."""
    if perturb_singular and not partial_pivoting:
        raise invalid("perturb_singular needs partial_pivoting; set both or neither")
    shape = (*matrices(rhs).shape[:-2], 3, rhs.shape[-2])
    if diagonals.shape != shape:
        raise invalid(f"diagonals must have shape {list(shape)} to match rhs, not {list(diagonals.shape)}")
    if not rhs.size:
        return rhs
    bands, rhs = _eliminate(diagonals, rhs, partial_pivoting)
    pivots = bands[..., :1, :]
    if perturb_singular:
        limits = np.finfo(bands.dtype)
        nudge = jnp.maximum(limits.eps * abs(bands).max((-2, -1), keepdims=True), limits.tiny)
        return _substitute_upward(
            bands.at[..., :1, :].add(jnp.where(abs(pivots) < limits.tiny, nudge, 0)), rhs
        )
    return jnp.where((pivots == 0).any(-1, keepdims=True), np.nan, _substitute_upward(bands, rhs))
