"""Cuts a SavedModel into a function for each signature, and the steps that set it up."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fnmesh_graph import ops
from fnmesh_graph.definitions import missing_function
from fnmesh_graph.graph_defs import Importer, RestoreStep
from fnmesh_graph.graph_defs.catalog import RESOURCES, resource_name
from fnmesh_graph.graph_defs.variable_uses import variable_uses
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import Error, failed_precondition, not_found
from fnmesh_protos.tf.graph_pb2 import FunctionDef, FunctionDefLibrary
from fnmesh_protos.tf.saved_model_pb2 import SignatureDef, TensorInfo
from fnmesh_protos.tf.tensor_pb2 import DT_INT64
from fnmesh_protos.v1.mesh_pb2 import SignatureInfo, TensorSpec
from fnmesh_storage import object_graph
from fnmesh_storage.saved_model import Asset, SavedModel

INIT_FUNCTION = "model/init"
_MOST_LISTED = 8


@dataclass(frozen=True)
class ModelFunctions:
    serving: FunctionDefLibrary
    restores: Sequence[RestoreStep]  # only for what the signatures and the init op use
    init: FunctionDefLibrary | None
    assets: Sequence[Asset]  # their contents are the arguments of the init function
    refusals: Mapping[str, Error]  # the signatures that were left out, each with the reason

    def everything(self) -> FunctionDefLibrary:
        init = [] if self.init is None else [self.init]
        return merge([self.serving, *init, *(step.library for step in self.restores)])


def function_name(signature: str) -> str:
    return f"signatures/{signature}"


def cut_model(
    model: SavedModel, check: Callable[[FunctionDefLibrary], object] | None = None
) -> ModelFunctions:
    """Cuts a SavedModel into functions.

    A signature's function takes and returns tensors in the order that `flatten` gives. With `check`, a
    signature that it refuses, or that cannot be cut, is left out, as long as another remains.
    """
    if not model.signatures:
        raise not_found(
            f"the model in {model.folder.label} has no signatures, so nothing in it can be called; "
            "export it with tf.saved_model.save(..., signatures=...) or Keras's model.export"
        )
    # Serving takes no derivatives, so the ops of gradient functions must not stop it.
    model.graph_def.library.ClearField("gradient")
    importer = Importer(model.graph_def, clear_devices=True)
    cuts, refusals = [], {}
    for key, signature in model.signatures.items():
        inputs, outputs = (
            [info.name for info in flatten(infos).values()] for infos in (signature.inputs, signature.outputs)
        )
        try:
            cut = importer.cut(function_name(key), inputs, outputs)
            if check is not None:
                check(cut)
            cuts.append(cut)
        except Error as error:
            refusals[key] = error.at(function=function_name(key)).with_traceback(None)
    if refusals and (check is None or not cuts):
        raise all_reasons(refusals)
    serving = merge(cuts)
    used = _resources(serving)
    assets = {asset.tensor: asset for asset in model.assets}
    init = None
    if model.init_op is not None:
        filenames = [asset.filename for asset in assets.values()]
        init = importer.cut(INIT_FUNCTION, [], [], [model.init_op], assets=list(assets), filenames=filenames)
        used |= _resources(init)
    restores = []
    if model.variables is not None and model.saver_def is not None:
        steps = importer.restore_steps("model/restore", model.saver_def.restore_op_name.partition(":")[0])
        restores = [step for step in steps if step.resource in used]
    restores += object_graph.restore_steps(
        model, "model/objects", used - {step.resource for step in restores}
    )
    functions = ModelFunctions(serving, restores, init, list(assets.values()), refusals)
    _check_restored(model, functions)
    return functions


def all_reasons(refusals: Mapping[str, Error]) -> Error:
    """Returns one error that says why each of some signatures cannot run."""
    (_, first), *others = refusals.items()
    for key, other in others[:_MOST_LISTED]:
        if other.message not in first.message:
            first.message += f"\nAlso, in the signature {key!r}: {other.message}"
    return first


def _check_restored(model: SavedModel, functions: ModelFunctions) -> None:
    """Refuses a model that reads a variable to which nothing gives a value."""
    restored = {step.resource for step in functions.restores}
    if not _resources(functions.serving, {ops.VARIABLE_HANDLE}) - restored:
        return
    library = {item.signature.name: item for item in functions.everything().function}
    roots = [name for name in (INIT_FUNCTION, *map(function_name, model.signatures)) if name in library]

    def lookup(name: str) -> FunctionDef:
        if name not in library:
            raise missing_function(name)
        return library[name]

    try:
        uses = variable_uses(roots, lookup)
    except Error:
        return  # the check of the model's ops comes next, and gives every reason at once
    if lacking := sorted(uses.needed - uses.assigned - restored):
        listed = ", ".join(map(repr, lacking[:5])) + (f" and {len(lacking) - 5} more" if lacking[5:] else "")
        raise failed_precondition(
            f"the model in {model.folder.label} reads the variable {listed}, which neither its checkpoint "
            "nor its init op gives a value; export it with a saver that covers every variable"
        )


def flatten(infos: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Returns the dense tensors, sorted by key.

    Those of a sparse or ragged `x` are `x/values`, `x/0` and so on.
    """
    return {name: part for key in sorted(infos) for name, part in _dense_parts(key, infos[key])}


def describe(signature: SignatureDef) -> SignatureInfo:
    def specs(infos: Mapping[str, TensorInfo], defaults: Iterable[str]) -> Iterator[TensorSpec]:
        for name, info in flatten(infos).items():
            shape = info.tensor_shape if info.HasField("tensor_shape") else tensors.shape_to_proto(None)
            dtype = dtypes.to_enum(dtypes.from_enum(info.dtype))  # without a reference type's mark
            yield TensorSpec(name=name, dtype=dtype, shape=shape, has_default=name in defaults)

    return SignatureInfo(
        inputs=specs(signature.inputs, signature.defaults), outputs=specs(signature.outputs, ())
    )


def merge(libraries: Iterable[FunctionDefLibrary]) -> FunctionDefLibrary:
    """Cuts of one graph, in which functions of one name are the same."""
    functions = {item.signature.name: item for library in libraries for item in library.function}
    return FunctionDefLibrary(function=functions.values())


def _dense_parts(key: str, info: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
    if info.HasField("coo_sparse"):
        sparse = info.coo_sparse
        for part, name, dtype, shape in (
            ("indices", sparse.indices_tensor_name, DT_INT64, [-1, -1]),
            ("values", sparse.values_tensor_name, info.dtype, [-1]),
            ("dense_shape", sparse.dense_shape_tensor_name, DT_INT64, [-1]),
        ):
            yield (
                f"{key}/{part}",
                TensorInfo(name=name, dtype=dtype, tensor_shape=tensors.shape_to_proto(shape)),
            )
    elif info.HasField("composite_tensor"):
        for position, component in enumerate(info.composite_tensor.components):
            yield from _dense_parts(f"{key}/{position}", component)
    else:
        yield key, info


def _resources(library: FunctionDefLibrary, kinds: Container[str] = RESOURCES) -> set[str]:
    nodes = (node for function in library.function for node in function.node_def)
    return {resource_name(node.attr) for node in nodes if node.op in kinds}
