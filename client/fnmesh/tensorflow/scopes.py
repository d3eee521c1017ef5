"""A block in which models are built straight onto a mesh."""

import contextlib
from typing import TYPE_CHECKING, Any, Self

import keras
import tensorflow as tf

from fnmesh.tensorflow import fitting, paths
from fnmesh.tensorflow.residents import is_built_on_mesh, residents_of
from fnmesh.variables import Variable
from fnmesh_protos.errors import failed_precondition, invalid

if TYPE_CHECKING:
    from fnmesh.mesh import Mesh


class Scope:
    """Variables that are made in its block have no value on the client. It may be entered again."""

    def __init__(self, mesh: "Mesh", name: str = "") -> None:
        self._residents = residents_of(mesh)
        self._prefix = f"{name}/" if name else ""
        self._roots: dict[str, Any] = {}
        self._residents.scopes.append(self._walk)
        self._blocks: list[contextlib.AbstractContextManager[object]] = []

    def __enter__(self) -> Self:
        self._blocks.append(self._residents.building())
        self._blocks[-1].__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._blocks.pop().__exit__(*exception)

    def track(self, **objects: Any) -> None:
        """Names the variables and tables of models, optimizers and modules: `scope/keyword/attribute/...`.

        Those that the objects gain later are named too. A name that the mesh has already is attached to.
        From now on, a Keras model's `fit`, `evaluate` and `predict` run on the mesh.
        """
        for keyword, item in objects.items():
            if self._roots.setdefault(keyword, item) is not item:
                raise invalid(
                    f"the scope already tracks another object as {keyword!r}; choose another keyword"
                )
            if isinstance(item, keras.Model) and not _lives_on_client(item):
                fitting.run_steps_on(self._residents, item)

    def shard(self, table: Any, shards: int) -> None:
        """Splits a variable by rows, or each matrix of a layer, which need not be built yet."""
        if isinstance(shards, bool) or not isinstance(shards, int) or shards < 1:
            raise invalid(f"shards must be a positive integer, not {shards!r}")
        if not isinstance(table, tf.__internal__.tracking.Trackable):
            raise invalid(f"shard() takes a layer or a variable, not {type(table).__name__}")
        for found in paths.walk({"": table}).values():
            remote = self._residents.remote(found.resource)
            if remote is not None and len(remote.shape) > 1 and max(len(remote.shards), 1) != shards:
                raise failed_precondition(
                    f"the variable {remote.name!r} is on the mesh already; call shard() before its first use"
                )
        self._residents.sharded.append((table, shards))

    def variables(self) -> dict[str, Variable]:
        """The mesh's side of all that is tracked, by name. What is not there yet is made now."""
        resources = [found.resource for found in self._walk().values()]
        return {remote.name: remote for remote in self._residents.create(resources)}

    def _walk(self) -> dict[int, paths.Found]:
        return paths.walk(self._roots, self._prefix)


def _lives_on_client(model: keras.Model) -> bool:
    """Whether it was built outside any scope. Tracking such a model only names its copies."""
    return bool(model.weights) and not any(is_built_on_mesh(paths.unwrap(item)) for item in model.weights)
