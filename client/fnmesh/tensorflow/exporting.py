"""Writes what is on a mesh for plain TensorFlow, without the client holding a large variable whole.

TensorFlow writes everything but the values that live on the mesh. Those come from a snapshot, go into
bundles of their own as slices, and are merged with TensorFlow's.
"""

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import grpc
import keras
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from fnmesh.tensorflow.functions import MeshFunction
from fnmesh.tensorflow.private_api import keras_internals, tensorflow_internals
from fnmesh.tensorflow.remote_resources import (
    RemoteResources,
    owner_of,
    remote_resources_of,
)
from fnmesh.tensorflow.traces import open_sizes
from fnmesh.tensorflow.variables import MeshVariable, left_to_export
from fnmesh_protos.errors import Error, invalid

_FILE_BYTES = 48 << 20  # about what the client holds at a time


def export_checkpoint(mesh: Any, checkpoint: Any, prefix: str | os.PathLike[str]) -> None:
    """Writes a `tf.train.Checkpoint` as `checkpoint.write(prefix)` would, with the values that the
    mesh has.
    """
    if not isinstance(checkpoint, tf.train.Checkpoint):
        raise invalid(
            f"a {type(checkpoint).__name__} is not a checkpoint; pass tf.train.Checkpoint(model=...)"
        )
    on_mesh, target = remote_resources_of(mesh), Path(prefix)
    _pull(on_mesh, tf.train.TrackableView(checkpoint).descendants())
    with _staging(target) as staging:
        rest = Path(staging, "rest")
        _write(on_mesh, lambda: checkpoint.write(str(rest)), rest, target)


def export_saved_model(
    mesh: Any, model: Any, directory: str | os.PathLike[str], input_signature: Sequence[Any] | None = None
) -> None:
    """Writes a Keras model, a function, or a dict of functions by signature name, with only what they use."""
    on_mesh, target = remote_resources_of(mesh), Path(directory)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise Error(grpc.StatusCode.ALREADY_EXISTS, f"{str(target)!r} is in use; export to a new folder")
    root = tf.Module()
    functions = model if isinstance(model, Mapping) else {"serving_default": model}
    root.functions = {key: _with_signature(item, input_signature) for key, item in functions.items()}
    if "serving_default" in functions:
        root.serve = root.functions["serving_default"]
    with on_mesh.lock, on_mesh.tracing(), open_sizes.for_any_length():
        signatures = {key: function.get_concrete_function() for key, function in root.functions.items()}
    handles = (tensor for concrete in signatures.values() for tensor in concrete.captured_inputs)
    resources = {id(handle): owner_of(handle) for handle in handles if handle.dtype == tf.resource}
    root.resources = list(resources.values())
    _pull(on_mesh, resources.values())
    with _staging(target) as staging:
        folder = Path(staging, "model")
        variables = folder / "variables" / "variables"

        def save() -> None:
            with on_mesh.lock, open_sizes.for_any_length():  # it traces the functions again
                tf.saved_model.save(root, str(folder), signatures)

        _write(on_mesh, save, variables, variables)
        _forget_devices(folder / "saved_model.pb")
        tensorflow_internals.write_fingerprint(str(folder))
        folder.replace(target)


def _staging(target: Path) -> "tempfile.TemporaryDirectory[str]":
    """Makes a temporary folder beside the target, so that a failed export leaves what was there, and a
    finished one is a rename.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent)


def _with_signature(function: Any, input_signature: Sequence[Any] | None) -> Any:
    if isinstance(function, MeshFunction):
        function = function.__wrapped__  # type: ignore[attr-defined]
    signature = input_signature
    if signature is None:
        signature = getattr(function, "input_signature", None)
    if signature is None and isinstance(function, keras.Model) and getattr(function, "inputs", None):
        inputs = keras_internals.symbolic_inputs(function)
        signature = [keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), inputs)]
    if signature is None:
        raise invalid(
            f"the inputs of {getattr(function, '__name__', type(function).__name__)} are not known; "
            "give input_signature=[tf.TensorSpec(...), ...]"
        )
    if isinstance(function, keras.Layer):
        return tf.function(lambda *inputs: function(*inputs), input_signature=signature)
    return tf.function(getattr(function, "python_function", function), input_signature=signature)


def _pull(on_mesh: RemoteResources, objects: Iterable[Any]) -> None:
    """Brings up to date those of the client's own variables and tables that have copies on the mesh."""
    for item in map(keras_internals.unwrap, objects):
        if (copy := on_mesh.copy_of(item)) is not None:
            copy.follow()
            copy.pull()


def _write(on_mesh: RemoteResources, save: Callable[[], object], saved: Path, prefix: Path) -> None:
    """Has `save` write a bundle at `saved`, and moves it to `prefix` with the mesh's values added."""
    left: list[tuple[Any, MeshVariable]] = []
    token = left_to_export.set(left)
    try:
        save()
    finally:
        left_to_export.reset(token)
    keys = defaultdict(list)
    for (entry, _), remote in zip(left, on_mesh.create([variable for _, variable in left])):
        keys[remote].append(entry.name)
    bundles = [f"{saved}-0"]
    # Closed even on a failure, because writers wait for the snapshot.
    with contextlib.closing(_in_files(on_mesh.mesh, keys)) as files:
        for entries in files:
            bundles.append(f"{saved}-{len(bundles)}")
            names, slices, tensors = zip(*entries)
            tf.raw_ops.SaveV2(
                prefix=bundles[-1], tensor_names=names, shape_and_slices=slices, tensors=tensors
            )
    # The merge renames the data files, and would then delete an index that it had written over.
    for file in list(saved.parent.glob(f"{saved.name}.*")):
        file.rename(file.with_stem(f"{saved.name}-0"))
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=bundles, destination_prefix=str(prefix), delete_old_dirs=False
    )


def _in_files(mesh: Any, keys: Mapping[Any, list[str]]) -> Generator[list[tuple[str, str, Any]], None, None]:
    """Yields the key, the slice and the value of every block, in groups that each make a file."""
    remotes = {remote.name: remote for remote in keys}
    entries: list[tuple[str, str, Any]] = []
    size = 0
    for name, start, block in mesh.snapshot(list(keys)) if keys else ():
        shape = remotes[name].shape
        extent = ":".join([f"{start},{len(block)}", *"-" * (len(shape) - 1)]) if shape else ""
        part = "" if block.shape == shape else f"{' '.join(map(str, shape))} {extent}"
        tensor = tf.constant(block, tf.string if block.dtype == object else None)
        entries += [(key, part, tensor) for key in keys[remotes[name]]]
        size += block.nbytes
        if size >= _FILE_BYTES:
            yield entries
            entries, size = [], 0
    if entries:
        yield entries


def _forget_devices(path: Path) -> None:
    model = SavedModel.FromString(path.read_bytes())
    for graph in (meta_graph.graph_def for meta_graph in model.meta_graphs):
        for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
            for node in nodes:
                node.device = ""
    path.write_bytes(model.SerializeToString(deterministic=True))
