"""A JAX primitive that makes a trusted StableHLO module part of the code being compiled."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from fnmesh_worker import jax_internals

_PRODUCTS = frozenset({"stablehlo.dot", "stablehlo.dot_general", "stablehlo.convolution"})


@dataclass(frozen=True, repr=False)
class Module:
    code: bytes  # MLIR bytecode or text, whose `main` has fixed shapes
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    needs_lapack: bool = False
    forbids_tf32: bool = False


PRIMITIVE = Primitive("stablehlo_call")
PRIMITIVE.multiple_results = True


def call(module: Module, inputs: Sequence[Any]) -> list[Any]:
    return list(PRIMITIVE.bind(*inputs, module=module))


def _outputs(*inputs: Any, module: Module) -> list[Any]:
    return [jax.core.ShapedArray(output.shape, output.dtype) for output in module.outputs]


def _run_alone(*inputs: Any, module: Module) -> Any:
    return jax.jit(functools.partial(PRIMITIVE.bind, module=module))(*inputs)


def _raise_precision(op: ir.Operation) -> ir.WalkResult:
    """A module's products have a precision of their own, which JAX's setting does not reach."""
    if op.name in _PRODUCTS and "algorithm" not in op.attributes:
        highest = ir.Attribute.parse("#stablehlo<precision HIGHEST>")
        op.attributes["precision_config"] = ir.ArrayAttr.get([highest, highest])
    return ir.WalkResult.ADVANCE


def _lower(context: Any, *inputs: Any, module: Module) -> Any:
    outer = context.module_context
    if module.needs_lapack:
        if tuple(outer.platforms) != ("cpu",):
            raise NotImplementedError("LAPACK runs only on the CPU")  # so the piece is compiled for that
        jax_internals.load_lapack()
    inner = ir.Module.parse(module.code)
    if module.forbids_tf32:
        inner.operation.walk(_raise_precision)
    main: Any = ir.SymbolTable(inner.operation)["main"]
    result_types = main.type.results
    name = mlir.merge_mlir_modules(outer.module, "module", inner, dst_symtab=outer.symbol_table)
    return func.CallOp(result_types, ir.FlatSymbolRefAttr.get(name), list(inputs)).results


PRIMITIVE.def_abstract_eval(_outputs)
PRIMITIVE.def_impl(_run_alone)
mlir.register_lowering(PRIMITIVE, _lower)
