"""What the recurrent kernels share: a loop over the steps of a sequence, and the arithmetic of gates."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax import lax

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.registry import Array, Xp

Arrays: TypeAlias = tuple[Array, ...]
# Takes the state and one row of each sequence. Returns the new state and one row of each result.
Step: TypeAlias = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]


def scan(
    xp: Xp, step: Step, state: Arrays, sequences: Arrays, reverse: bool = False
) -> tuple[Arrays, Arrays]:
    """Runs `step` along the first axis, and returns the last state and the stacked results."""
    if xp is not np:
        found: tuple[Arrays, Arrays] = lax.scan(step, state, sequences, reverse=reverse)
        return found
    length = len(sequences[0])
    if not length:
        _, rows = step(state, tuple(np.zeros(x.shape[1:], x.dtype) for x in sequences))
        return state, tuple(np.empty((0, *row.shape), row.dtype) for row in rows)
    stacks: Arrays = ()
    for at in range(length)[:: -1 if reverse else 1]:
        state, rows = step(state, tuple([x[at] for x in sequences]))
        stacks = stacks or tuple(np.empty((length, *row.shape), row.dtype) for row in rows)
        for stack, row in zip(stacks, rows):
            stack[at] = row
    return state, stacks


def sigmoid(xp: Xp, x: Array) -> Array:
    return 1 / (1 + np.exp(-x)) if xp is np else lax.logistic(x)


def split_gates(x: Array, order: str) -> dict[str, Array]:
    """Cuts the last axis into equal parts, which have one letter of `order` each."""
    units = x.shape[-1] // len(order)
    return {gate: x[..., at * units : (at + 1) * units] for at, gate in enumerate(order)}


def join_gates(xp: Xp, order: str, **gates: Array) -> Array:
    return xp.concatenate([gates[gate] for gate in order], -1)


def flat_steps(x: Array) -> Array:
    """Makes a matrix of [step, sequence, feature], so that all steps take one product."""
    return x.reshape(x.shape[0] * x.shape[1], x.shape[2])


def project(x: Array, weights: Array) -> Array:
    return (flat_steps(x) @ weights).reshape(*x.shape[:2], weights.shape[1])


def require_shapes(wanted: Sequence[int], **arrays: Any) -> None:
    for name, x in arrays.items():
        if x.shape != tuple(wanted):
            raise invalid(f"{name} must have shape {list(wanted)}, but has {list(x.shape)}")


def require_rank(rank: int, **arrays: Any) -> None:
    for name, x in arrays.items():
        if x.ndim != rank:
            raise invalid(f"{name} must have rank {rank}, but has shape {list(x.shape)}")
