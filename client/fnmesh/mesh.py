"""The blocking client."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

from fnmesh.base_mesh import BaseMesh
from fnmesh.handles.functions import Function
from fnmesh.handles.models import Model
from fnmesh.handles.variables import Variable
from fnmesh.parallel import ParallelDevice
from fnmesh.transport.blocking import BlockingTransport
from fnmesh.transport.connection import FIRST_CONTACT_SECONDS, Connection
from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport.tls import TLS

if TYPE_CHECKING:
    from fnmesh.tensorflow import MeshFunction, Scope


class Mesh(BaseMesh[Variable, Function, Model, ParallelDevice]):
    """A connection to a coordinator, within one namespace. Threads may share it."""

    _variable, _function, _model, _parallel_device = Variable, Function, Model, ParallelDevice

    def __init__(self, connection: Connection, on_close: Callable[[], object] = lambda: None) -> None:
        self.address, self.namespace = connection.address, connection.namespace
        self.tensorflow_state: Any = None  # which of the process's TensorFlow variables are on this mesh
        self._transport = BlockingTransport(connection)
        self._on_close = on_close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def transport(self) -> BlockingTransport:
        return self._transport

    @property
    def blocking(self) -> Self:
        return self

    def close(self) -> None:
        """Cancels the calls in progress. A mesh from `fnmesh.local` ends too."""
        self._transport.close()
        self._on_close()

    def snapshot(self, which: Iterable[Variable]) -> Iterator[tuple[str, int, Tensor]]:
        """Yields the variables as they are at one moment: the name, the first row and the rows of each block.

        Calls that write them go on meanwhile, unless a worker has no room to keep the old values.
        """
        stream = self._open_snapshot(which)
        try:
            while (block := self._next_block(stream)) is not None:
                yield block
        finally:
            stream.cancel()

    def function(self, function: Callable[..., Any]) -> "MeshFunction":
        """Wraps a `tf.function`, so that it runs on the mesh with the variables and tables it captures."""
        from fnmesh.tensorflow import MeshFunction

        return MeshFunction(self, function)

    def scope(
        self,
        name: str = "",
        *,
        attach: bool | None = None,
        replicas: int = 1,
        asynchronous: bool = False,
        max_staleness: int | None = None,
    ) -> "Scope":
        """Returns a block in which TensorFlow and Keras build their variables on the mesh, and not here.

        If the mesh has a variable's name already, `attach=True` takes its value, and `attach=False` replaces
        it. The default attaches, and warns if this process has used the name for another model.

        With `replicas`, each batch is split over that many workers. With `asynchronous`, the steps of several
        feeders overlap, and each reads weights that are at most `max_staleness` steps old, by default 4.
        """
        from fnmesh.tensorflow import Scope

        return Scope(self, name, attach, replicas, asynchronous, max_staleness)


def connect(
    address: str,
    *,
    namespace: str = "default",
    token: str | None = None,
    tls: TLS | bool | str | os.PathLike[str] | None = None,
) -> Mesh:
    """Connects to a coordinator, or to the leader among several, as in "a:7420,b:7420".

    The token defaults to FNMESH_TOKEN. `tls` is True to trust the system's authorities, the path of one to
    trust, or a `fnmesh.TLS`.
    """
    mesh = Mesh(Connection(address, namespace, token, tls))
    mesh.transport.close_after(mesh)
    try:
        mesh.transport.greet(FIRST_CONTACT_SECONDS)
    except Error:
        mesh.close()
        raise
    return mesh
