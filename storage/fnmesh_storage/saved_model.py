"""Opens the folder of a SavedModel. Nothing here runs its graph."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from google.protobuf import empty_pb2
from google.protobuf.message import DecodeError

from fnmesh_protos import model_files, text_messages
from fnmesh_protos.errors import Error, data_loss, invalid, not_found, unimplemented
from fnmesh_protos.tf import saved_model_pb2 as pb
from fnmesh_protos.tf.graph_pb2 import GraphDef
from fnmesh_storage.bundle import BundleReader
from fnmesh_storage.files import Folder

_SERVE = "serve"
_INIT_SIGNATURE = "__saved_model_init_op"
_PSEUDO_SIGNATURES = (_INIT_SIGNATURE, "__saved_model_train_op")
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_ASSET_COLLECTION = "saved_model_assets"
_CHECKPOINT = "variables/variables"
OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# How the names start of the ops whose state a saver keeps.
_SAVED_OPS = ("VarHandleOp", "Variable", "MutableHashTable", "MutableDenseHashTable")
# Protocol buffers go no further.
_MAX_GRAPH_BYTES = 2 << 30


@dataclass(frozen=True)
class Asset:
    """A file that the model reads, such as a vocabulary. TensorFlow feeds its path to `tensor`."""

    tensor: str
    filename: str
    folder: Folder = field(repr=False)

    def size(self) -> int:
        return self.folder.size(self.filename)

    def read(self) -> bytes:
        content = self.folder.read(self.filename)
        model_files.refuse_lfs_pointer(self.folder.describe(self.filename), content)
        return content


@dataclass(frozen=True)
class SavedModel:
    """Keeps the checkpoint's files open until it is closed."""

    folder: Folder
    # The number of its folder, if it was picked from a folder of versions.
    version: int | None
    meta_graph: pb.MetaGraphDef = field(repr=False)
    # Only those that can be called.
    signatures: Mapping[str, pb.SignatureDef] = field(repr=False)
    # The node to run once the variables are restored.
    init_op: str | None
    saver_def: pb.SaverDef | None = field(repr=False)
    assets: tuple[Asset, ...]
    variables: BundleReader | None

    @property
    def graph_def(self) -> GraphDef:
        return self.meta_graph.graph_def

    def close(self) -> None:
        if self.variables:
            self.variables.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()


def open_saved_model(folder: Folder, tags: Collection[str] = ()) -> SavedModel:
    """Opens the model in a folder, or the newest of the folder's numbered versions.

    `tags` are exactly those of the graph to use. By default, it is one that is tagged for serving.
    """
    version, _, graph_file = _find_graph_file(folder).rpartition("/")
    if version:
        folder = folder.child(version)
    label = folder.describe(graph_file)
    meta_graph = _serving_graph(label, _parse(folder, graph_file), set(tags))
    signatures = meta_graph.signature_def
    return SavedModel(
        folder=folder,
        version=int(version) if version else None,
        meta_graph=meta_graph,
        signatures={key: signatures[key] for key in sorted(signatures) if key not in _PSEUDO_SIGNATURES},
        init_op=_init_op(label, meta_graph),
        saver_def=meta_graph.saver_def if meta_graph.saver_def.restore_op_name else None,
        assets=_assets(label, meta_graph, folder.child("assets")),
        variables=_variables(meta_graph, folder),
    )


def _find_graph_file(folder: Folder) -> str:
    try:
        return model_files.find_graph_file(folder, folder.label)
    except Error:
        head = _head_if_file(folder)
        if head is None:
            raise
        raise model_files.explain_file(folder.label, head) from None


def _head_if_file(folder: Folder) -> bytes | None:
    try:
        with folder.open("") as file:
            head = file.head(model_files.HEAD_BYTES)
    except Error:
        return None
    # A web server may answer for a folder with a page.
    return None if head.lstrip().startswith(b"<") else head


def _parse(folder: Folder, name: str) -> pb.SavedModel:
    with folder.open(name) as file:
        if file.size >= _MAX_GRAPH_BYTES:
            raise _corrupt(file.label, "it is larger than a graph can be")
        content = file.read()
    model_files.refuse_lfs_pointer(file.label, content)
    model = pb.SavedModel()
    try:
        if name.endswith(".pb"):
            model.ParseFromString(content)
        else:
            text = text_messages.decode(content)
            text_messages.parse(text, model, allow_unknown_field=True, descriptor_pool=_PackedTypes())
    except (DecodeError, ValueError) as error:
        raise _corrupt(file.label, str(error)) from None
    return model


class _PackedTypes:
    """Resolves TensorFlow's type names, which text spells out inside an Any. Only assets matter."""

    def FindMessageTypeByName(self, name: str) -> Any:
        return (pb.AssetFileDef if name.endswith(".AssetFileDef") else empty_pb2.Empty).DESCRIPTOR


def _serving_graph(label: str, model: pb.SavedModel, wanted: set[str]) -> pb.MetaGraphDef:
    if not model.meta_graphs:
        raise _corrupt(label, "it holds no meta graph (for a frozen graph, use register_graph)")
    tagged = [(graph, set(graph.meta_info_def.tags)) for graph in model.meta_graphs]
    serving = [graph for graph, own in tagged if (own == wanted if wanted else _SERVE in own)]
    if not serving:
        tags = "; ".join(str(list(graph.meta_info_def.tags)) for graph in model.meta_graphs[:8])
        if wanted:
            raise not_found(
                f"Could not find meta graph def matching supplied tags {sorted(wanted)}: "
                f"{label} has only {tags}; "
                "give one of those as --saved_model_tags"
            )
        raise not_found(f"{label} has no graph tagged {_SERVE!r}, only {tags}; export the model for serving")
    # Further tags mark variants for particular hardware.
    return min(serving, key=lambda graph: len(graph.meta_info_def.tags))


def _init_op(label: str, meta_graph: pb.MetaGraphDef) -> str | None:
    names: list[str] = []
    if _INIT_SIGNATURE in meta_graph.signature_def:
        names = [info.name for info in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
    for key in _INIT_COLLECTIONS:
        if not names and key in meta_graph.collection_def:
            names = list(meta_graph.collection_def[key].node_list.value)
    if len(names) > 1:
        raise invalid(f"{label} has {len(names)} init ops; group them into one, and export it again")
    return names[0].partition(":")[0] if names else None


def _assets(label: str, meta_graph: pb.MetaGraphDef, folder: Folder) -> tuple[Asset, ...]:
    described = list(meta_graph.asset_file_def)
    if not described and _ASSET_COLLECTION in meta_graph.collection_def:
        packed = meta_graph.collection_def[_ASSET_COLLECTION].any_list.value
        try:
            described = [pb.AssetFileDef.FromString(item.value) for item in packed]
        except DecodeError:
            raise _corrupt(label, "its list of assets cannot be read") from None
    for asset in described:
        # Refuses a name that leads elsewhere now, whether or not the asset is ever read.
        folder.child(asset.filename)
    return tuple(Asset(asset.tensor_info.name, asset.filename, folder) for asset in described)


def _variables(meta_graph: pb.MetaGraphDef, folder: Folder) -> BundleReader | None:
    if not meta_graph.saver_def.restore_op_name and not meta_graph.HasField("object_graph_def"):
        return None
    if not folder.exists(f"{_CHECKPOINT}.index"):
        if not any(node.op.startswith(_SAVED_OPS) for node in meta_graph.graph_def.node):
            return None
        if meta_graph.saver_def.version == pb.SaverDef.V1:
            raise unimplemented(
                f"{folder.label} keeps its variables in the V1 checkpoint format; "
                "load it in TensorFlow, and save it again"
            )
        raise not_found(
            f"the model in {folder.label} has variables, but {_CHECKPOINT}.index is missing; "
            "copy the whole folder, with its variables folder"
        )
    reader = BundleReader(folder, _CHECKPOINT)
    if not reader.entries.keys() - {OBJECT_GRAPH_KEY}:
        return None
    try:
        reader.check_files()
    except Error:
        reader.close()
        raise
    return reader


def _corrupt(label: str, cause: str) -> Error:
    return data_loss(f"{label} is truncated or corrupt: {cause}; copy it again, or export the model anew")
