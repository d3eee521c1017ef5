"""A block in which models are built straight onto a mesh."""

import contextlib
import weakref
from typing import Any, Self

import keras
import numpy as np

from fnmesh.handles.variables import Variable
from fnmesh.tensorflow import paths, sharded_keras
from fnmesh.tensorflow.private_api import keras_internals, tensorflow_internals
from fnmesh.tensorflow.remote_resources import RemoteResources, is_built_on_mesh, remote_resources_of
from fnmesh.tensorflow.traces.replicas import Strategy
from fnmesh.tensorflow.training import fitting
from fnmesh.tensorflow.training.sharing import Ledger, SharedDataset
from fnmesh_protos.errors import failed_precondition, invalid


class Scope:
    """Variables that are made in its block have no value on the client. It may be entered again."""

    def __init__(
        self,
        mesh: Any,
        name: str = "",
        attach: bool | None = None,
        replicas: int = 1,
        asynchronous: bool = False,
        max_staleness: int | None = None,
    ) -> None:
        strategy = Strategy.of(replicas, asynchronous, max_staleness)
        sharded_keras.install()
        self._remote_resources = remote_resources_of(mesh)
        self._roots: dict[str, Any] = {}
        self._tracked = paths.TrackedObjects(self, f"{name}/" if name else "", attach, strategy)
        with self._remote_resources.lock:
            self._remote_resources.scopes.append(self._tracked)
        self._blocks: list[contextlib.AbstractContextManager[object]] = []

    def __enter__(self) -> Self:
        self._blocks.append(self._remote_resources.building(self))
        self._blocks[-1].__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._blocks.pop().__exit__(*exception)

    def track(self, **objects: Any) -> None:
        """Names the variables and tables of models, optimizers and modules: `scope/keyword/attribute/...`.

        Those that the objects gain later are named too. See `Mesh.scope` for names in use.
        From now on, `fit`, `evaluate` and `predict` run on the mesh, for a Keras model and those in it.
        """
        for keyword, item in objects.items():
            if self._roots.setdefault(keyword, item) is not item:
                raise invalid(
                    f"the scope already tracks another object as {keyword!r}; choose another keyword"
                )
            self._tracked.add(keyword, item)
            fitting.run_steps_on(self._remote_resources, item, is_tracked=True)
            for layer in paths.instances(item, keras.layers.Normalization):
                _share_statistics(self._remote_resources, layer)

    def shard(self, table: Any, shards: int) -> None:
        """Splits a variable by rows, or each matrix of a layer, which need not be built yet."""
        if isinstance(shards, bool) or not isinstance(shards, int) or shards < 1:
            raise invalid(f"shards must be a positive integer, not {shards!r}")
        if not isinstance(table, tensorflow_internals.Trackable):
            raise invalid(f"shard() takes a layer or a variable, not {type(table).__name__}")
        for remote in map(self._remote_resources.remote, paths.to_shard(table)):
            if remote is not None and len(remote.shape) > 1 and max(len(remote.shards), 1) != shards:
                raise failed_precondition(
                    f"the variable {remote.name!r} is on the mesh already; call shard() before its first use"
                )
        self._remote_resources.sharded.append((weakref.ref(table), shards))

    def share(self, dataset: Any, name: str = "dataset") -> SharedDataset:
        """Divides a dataset of batches among the feeders that share it under this name, which is tracked.

        Each epoch trains on every batch once, even if a feeder dies. Every feeder must get the same batches
        from its dataset, in the same order.
        """
        with self:
            ledger = Ledger()
        shared = SharedDataset(self._remote_resources.mesh, dataset, ledger)
        self.track(**{name: ledger})
        return shared

    def variables(self) -> dict[str, Variable]:
        """Returns the mesh's side of all that is tracked, by name. What is not there yet is made now."""
        resources = [found.resource for found in self._tracked.walk().values()]
        return {remote.name: remote for remote in self._remote_resources.create(resources)}


def _share_statistics(on_mesh: RemoteResources, layer: keras.layers.Normalization) -> None:
    """Puts what `adapt` found on the mesh, or takes it from there.

    The layer computes with constants that it has read from its variables, so no function would do either.
    """
    variables = map(keras_internals.unwrap, layer.weights)
    new = [item for item in variables if is_built_on_mesh(item) and item.remote is None]
    own_values = [item.first_value for item in new]
    if not all(np.array_equal(own, remote.read()) for own, remote in zip(own_values, on_mesh.create(new))):
        layer.finalize_state()
