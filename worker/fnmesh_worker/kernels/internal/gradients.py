"""The kernel that has JAX differentiate another kernel."""

from typing import Any

import jax
import jax.numpy as jnp

from fnmesh_graph import ops, signatures
from fnmesh_graph.attrs import Attrs, Callee
from fnmesh_graph.gradients.activity import is_continuous
from fnmesh_graph.gradients.kernel_op import KERNEL_VJP, no_gradient
from fnmesh_protos import dtypes
from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.registry import (
    KERNELS,
    STATIC_RULES,
    Array,
    Backend,
    BoundKernel,
    static_slots,
    xla_kernel,
)


def _forward_attrs(f: Callee) -> Attrs:
    if f.name not in KERNELS or f.name in ops.INTERNAL or KERNELS[f.name].backend is Backend.HOST:
        raise no_gradient(f.name)
    signature = signatures.signature(f.name)
    attrs = signatures.resolve_attrs(signature, f.attrs)
    types = signatures.flat_dtypes([*signature.input_arg, *signature.output_arg], attrs)
    if signature.is_stateful or not all(map(dtypes.is_numeric, types)):
        raise no_gradient(f.name)
    return attrs


def _static_slots(attrs: Attrs) -> list[int]:
    """Returns the positions of the inputs that decide shapes.

    The forward op's inputs come first, so its static ones keep their positions.
    """
    f = attrs["f"]
    if f.name not in KERNELS:
        return []  # the kernel refuses it, and so the error names the node
    slots = static_slots(f.name, signatures.resolve_attrs(signatures.signature(f.name), f.attrs))
    return [slot for slot in slots if slot < len(attrs["Tin"])]


STATIC_RULES[KERNEL_VJP] = _static_slots


@xla_kernel(KERNEL_VJP)
def kernel_vjp(
    inputs: list[Array], *, f: Callee, wrt: tuple[int, ...], outputs: tuple[int, ...]
) -> list[Array]:
    attrs = _forward_attrs(f)
    forward, signature = BoundKernel(f.name, attrs), signatures.signature(f.name)
    takes, gives = (
        signatures.flat_dtypes(args, attrs) for args in (signature.input_arg, signature.output_arg)
    )
    checks.require(
        all(0 <= i < len(takes) and is_continuous(takes[i]) and i not in forward.static for i in wrt)
        and all(0 <= i < len(gives) and is_continuous(gives[i]) for i in outputs)
        and [x.dtype for x in inputs] == [*takes, *(gives[i] for i in outputs)],
        f"give the inputs of {f.name} and then the gradients of `outputs`; `wrt` must name floats",
    )
    primals, gradients = inputs[: len(takes)], inputs[len(takes) :]

    def function(*chosen: Array) -> list[Any]:
        given = dict(zip(wrt, chosen))
        # The forward node makes the checks. Those made again here belong to an inner trace, and are dropped.
        with checks.tracing(None):
            results = forward(jnp, [given.get(i, x) for i, x in enumerate(primals)])
        return [jnp.asarray(results[i]) for i in outputs]

    results, transpose = jax.vjp(function, *(primals[i] for i in wrt))
    checks.require(
        [y.shape for y in results] == [g.shape for g in gradients],
        f"each gradient must have the shape of its output of {f.name}",
    )
    # JAX multiplies by the Jacobian's transpose, and TensorFlow by its conjugate transpose.
    return [g.conj() for g in transpose([g.conj() for g in gradients])]
