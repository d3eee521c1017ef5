"""Makes an exported module into one for a CPU and for given shapes, with no sharding and no tokens.

A client's module can crash MLIR, so only the child process may call this.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.extend.mlir
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo
from jaxlib.mlir.passmanager import PassManager

from fnmesh_graph.xla import modules
from fnmesh_graph.xla.bytecode import Operation
from fnmesh_protos import dtypes
from fnmesh_protos.errors import invalid
from fnmesh_worker.stablehlo import lapack
from fnmesh_worker.stablehlo.messages import Answer, Request

_CUSTOM_CALL = "stablehlo.custom_call"
_PLACEMENT_ATTRIBUTES = (
    "mhlo.sharding",
    "mhlo.frontend_attributes",
    "sdy.sharding",
    "arg_attrs",
    "res_attrs",
)


def specialize(request: Request, code: bytes) -> tuple[Answer, bytes]:
    with mlir.make_ir_context() as context, ir.Location.unknown():
        module = _parse(context, code)
        _check_operations(module, has_other_platforms=True)
        _drop_placement(module)
        _add_entry(module, request)
        module = _refined(module, request.checks_shapes)
        _take_known_branches(module)
        _run_passes(module, "symbol-dce")
        _check_operations(module, has_other_platforms=False)
        needs_lapack = _check_lapack_calls(module)
        _run_passes(module, "strip-debuginfo")
        shapes = [tuple(result.shape) for result in _main(module).type.results]
        return Answer(shapes, needs_lapack), mlir.module_to_bytecode(module)


def _parse(context: Any, code: bytes) -> Any:
    try:
        module = stablehlo.deserialize_portable_artifact(context, code)
    except ValueError:
        raise modules.malformed(
            f"StableHLO {stablehlo.get_current_version()} cannot read it, so it is damaged or newer"
        ) from None
    module.operation.verify()
    return module


def _refined(module: Any, checks_shapes: bool) -> Any:
    """Works out every shape from those of the inputs, and evaluates the assertions about them."""
    refine = functools.partial(
        jax.extend.mlir.refine_polymorphic_shapes, enable_shape_assertions=checks_shapes
    )
    try:
        return ir.Module.parse(refine(mlir.module_to_bytecode(module)))
    except jax.errors.JaxRuntimeError:
        # An assertion explains a wrong shape better than the operation that it breaks. With no results, only
        # the assertions are left.
        main = _main(module)
        *_, end = main.entry_block.operations
        with ir.InsertionPoint(end):
            func.ReturnOp([])
        end.erase()
        main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(main.type.inputs, []))
        refine(mlir.module_to_bytecode(module))
        raise


def _run_passes(module: Any, passes: str) -> None:
    PassManager.parse(f"builtin.module({passes})").run(module.operation)


def _main(module: Any) -> Any:
    symbols = ir.SymbolTable(module.operation)
    if "main" not in symbols or not isinstance(symbols["main"], func.FuncOp):
        raise modules.malformed("it has no function named main")
    return symbols["main"]


def _walk(op: Any) -> Iterator[Any]:
    """Yields the operations within one, each after those that it holds. The caller may erase what it gets."""
    for region in op.regions:
        for block in region.blocks:
            for inner in [view.operation for view in block.operations]:
                yield from _walk(inner)
                yield inner


def _target(op: Any) -> str:
    return str(op.attributes["call_target_name"].value) if op.name == _CUSTOM_CALL else ""


def _replace(op: Any, values: Sequence[Any]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def _check_operations(module: Any, has_other_platforms: bool) -> None:
    found = {Operation(op.name, _target(op)) for op in _walk(module.operation)}
    modules.check_operations(found, has_other_platforms)


def _drop_placement(module: Any) -> None:
    """Drops the shardings, which change no value. The whole module runs on one device."""
    for op in _walk(module.operation):
        if op.name in ("sdy.mesh", "sdy.sharding_group"):
            op.erase()
        elif op.name.startswith(("sdy.", "builtin.unrealized")) or _target(op) in modules.ANNOTATIONS:
            _replace(op, list(op.operands))
        else:
            for name in _PLACEMENT_ATTRIBUTES:
                if name in op.attributes:
                    del op.attributes[name]


def _add_entry(module: Any, request: Request) -> None:
    """Adds a `main` of fixed shapes, which gives the old one its platform index and its tokens."""
    exported, token = _main(module), stablehlo.TokenType.get()
    has_platform = request.platform_index is not None
    takes = [kind for kind in exported.type.inputs[has_platform:] if kind != token]
    gives = [kind for kind in exported.type.results if kind != token]
    _check_types("takes", takes, request.input_dtypes)
    _check_types("gives", gives, request.output_dtypes)
    fixed = [_fixed(*item) for item in enumerate(zip(takes, request.input_shapes))]
    symbols, name = ir.SymbolTable(module.operation), "exported"
    while name in symbols:
        name += "_"
    for op in module.body.operations:
        op.attributes["sym_visibility"] = ir.StringAttr.get("private")
    ir.SymbolTable.set_symbol_name(exported, name)
    with ir.InsertionPoint(module.body):
        entry: Any = func.FuncOp("main", (fixed, gives))
    with ir.InsertionPoint(entry.add_entry_block()):
        given = iter(entry.arguments)
        args: list[Any] = []
        for kind in exported.type.inputs:
            if request.platform_index is not None and not args:
                args.append(stablehlo.convert(kind, mlir.ir_constant(np.int32(request.platform_index))))
            else:
                args.append(
                    stablehlo.create_token() if kind == token else stablehlo.convert(kind, next(given))
                )
        results = func.CallOp(exported.type.results, ir.FlatSymbolRefAttr.get(name), args).results
        func.ReturnOp([result for result in results if result.type != token])
    module.operation.verify()


def _check_types(verb: str, kinds: Sequence[Any], declared: Sequence[int]) -> None:
    wanted = [mlir.dtype_to_ir_type(dtypes.from_enum(number)) for number in declared]
    found = [kind.element_type if isinstance(kind, ir.ShapedType) else kind for kind in kinds]
    if found != wanted:
        ours, theirs = (", ".join(map(str, types)) for types in (found, wanted))
        raise modules.malformed(f"it {verb} ({ours}), and its node declares ({theirs})")


def _fixed(position: int, item: tuple[Any, Sequence[int]]) -> Any:
    kind, shape = item
    if kind.has_rank and (
        kind.rank != len(shape)
        or any(not kind.is_dynamic_dim(axis) and kind.shape[axis] != size for axis, size in enumerate(shape))
    ):
        raise invalid(f"input {position} has shape {list(shape)}, but the module was exported for {kind}")
    return ir.RankedTensorType.get(list(shape), kind.element_type)


def _take_known_branches(module: Any) -> None:
    """Replaces each choice by a constant, such as the platform index, with the branch that it takes."""
    for op in _walk(module.operation):
        if op.name == "stablehlo.case" and (index := _known_integer(op.operands[0])) is not None:
            chosen = op.regions[index if 0 <= index < len(op.regions) else len(op.regions) - 1]
            *steps, end = chosen.blocks[0].operations
            for step in steps:
                step.move_before(op)
            _replace(op, list(end.operands))


def _known_integer(value: Any) -> int | None:
    if not isinstance(value, ir.OpResult) or str(value.type) not in ("tensor<i32>", "tensor<i64>"):
        return None
    source = value.owner.operation
    if source.name == "stablehlo.convert":
        known = _known_integer(source.operands[0])
        return known if known is not None and abs(known) < 1 << 31 else None
    return int(np.asarray(source.attributes["value"])) if source.name == "stablehlo.constant" else None


def _check_lapack_calls(module: Any) -> bool:
    """Returns whether there are any."""
    calls = [
        (op, found[1]) for op in _walk(module.operation) if (found := modules.LAPACK.fullmatch(_target(op)))
    ]
    for op, routine in calls:
        configs = [
            op.attributes[name] for name in ("mhlo.backend_config", "backend_config") if name in op.attributes
        ]
        configs = [config for config in configs if str(config) != '""']
        if len(configs) != 1 or not isinstance(configs[0], ir.DictAttr):
            raise modules.malformed(f"a call of LAPACK's {routine} must have one dictionary of attributes")
        config: Any = configs[0]
        letters = {item.name: chr(item.attr.value) for item in config}
        operands, results = ([value.type.shape for value in values] for values in (op.operands, op.results))
        lapack.check(routine, letters, operands, results)
    return bool(calls)
