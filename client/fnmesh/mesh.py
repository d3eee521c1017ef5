"""The blocking client."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from fnmesh import definitions, single_ops, uploads, variables
from fnmesh.caller import Caller
from fnmesh.calls import CallFuture, Order
from fnmesh.connection import MESH, Connection
from fnmesh.functions import Function
from fnmesh.listings import Listing
from fnmesh.models import Model
from fnmesh.parallel import ParallelDevice
from fnmesh.profiles import Profile
from fnmesh.remote_tensors import RemoteTensor
from fnmesh.variables import Variable
from fnmesh_graph import graph_defs
from fnmesh_graph.building.attributes import to_attr_value
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.graph_pb2 import GraphDebugInfo
from fnmesh_protos.transport import rpc
from fnmesh_protos.transport.tls import TLS
from fnmesh_protos.v1 import mesh_pb2 as pb

if TYPE_CHECKING:
    from fnmesh.tensorflow import MeshFunction, Scope

# A wrong address should fail soon, and a server that is just starting should not.
_FIRST_CONTACT_SECONDS = 3


@dataclass(frozen=True)
class Worker:
    name: str
    pid: int
    alive: bool
    devices: tuple[str, ...]
    memory_used: int  # the bytes of its variables and tables
    memory_limit: int | None
    draining: bool = False


@dataclass(frozen=True)
class Drained:
    worker: str
    heir: str  # runs the nodes that ask for the drained worker
    variables: int  # how many were moved, and their bytes
    bytes: int


class Mesh:
    """A connection to a coordinator, within one namespace. Threads may share it."""

    def __init__(self, connection: Connection, on_close: Callable[[], object] = lambda: None) -> None:
        self._connection = connection
        self._caller = Caller(connection)
        self.address = connection.address
        self.namespace = connection.namespace
        self._on_close = on_close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<fnmesh.Mesh at {self.address}, namespace {self.namespace!r}>"

    def close(self) -> None:
        """Cancels the calls in progress. A mesh from `fnmesh.local` ends too."""
        self._caller.close()
        self._on_close()

    def workers(self) -> list[Worker]:
        listed = self._connection.request(MESH["ListWorkers"], pb.ListWorkersRequest()).workers
        return [
            Worker(
                w.name, w.pid, w.alive, tuple(w.devices), w.memory_used, w.memory_limit or None, w.draining
            )
            for w in listed
        ]

    def drain(self, worker: str | Worker) -> Drained:
        """Moves a worker's variables, of every namespace, to the others and retires it. Calls go on."""
        name = worker if isinstance(worker, str) else worker.name
        request = pb.DrainRequest(call_id=self._connection.new_call_id(), worker=name)
        done = self._connection.request(MESH["Drain"], request)
        return Drained(done.worker, done.heir, done.variables, done.bytes)

    @property
    def functions(self) -> Listing[Function]:
        def fetch(name: str) -> dict[str, Function]:
            return {
                info.signature.name: Function(self, info.signature)
                for info in self._list("ListFunctions", name).functions
            }

        return Listing(fetch)

    @property
    def variables(self) -> Listing[Variable]:
        return Listing(
            lambda name: {
                info.name: Variable(self, info) for info in self._list("ListVariables", name).variables
            }
        )

    @property
    def models(self) -> Listing[Model]:
        return Listing(
            lambda name: {info.name: Model(self, info) for info in self._list("ListModels", name).models}
        )

    def variable(
        self,
        name: str,
        value: Any,
        device: str | Sequence[str] | None = None,
        *,
        shards: int = 1,
        beside: Variable | str | None = None,
    ) -> Variable:
        """Creates a variable: on the worker with the most room, unless `device` says where.

        `shards` splits its rows among that many workers, and `device` may then list them. `beside` is a
        variable whose device it takes, and whose shards if the two have as many rows.
        """
        new = variables.new_variable(name, device, shards, beside)
        return Variable(self, self._caller.run(*variables.creation(new, value)))

    def snapshot(self, which: Iterable[Variable]) -> Iterator[tuple[str, int, Tensor]]:
        """The variables as they are at one moment: the name, the first row and the rows of each block.

        Calls that write them wait until the last block has been taken, or the iterator is closed.
        """
        return variables.snapshot(self, list(which))

    def register(self, source: definitions.Source, *, debug_info: GraphDebugInfo | None = None) -> Function:
        """Adds a FunctionDef, or all of a FunctionDefLibrary, and returns the last function."""
        library = definitions.read_library(source)
        if not library.function and not library.gradient:
            raise invalid("the library holds no function")
        request = pb.RegisterRequest(
            namespace=self.namespace, call_id=self._connection.new_call_id(), library=library
        )
        if debug_info is not None:
            request.debug_info.ParseFromString(debug_info.SerializeToString())
        self._caller.change(MESH["Register"], request)
        if not library.function:
            return self.functions[library.gradient[-1].function_name]
        return Function(self, copy.deepcopy(library.function[-1].signature))

    def register_graph(
        self,
        source: definitions.Source,
        *,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        targets: Sequence[str] = (),
        container: str = "",
    ) -> Function:
        """Cuts a GraphDef into a function from the tensors `inputs` to the tensors `outputs`.

        `targets` are nodes to run for their effects. The graph's variables are the namespace's, by their
        names, so one cut can initialize what another uses. `container` goes before those names, to
        keep one graph's variables apart from another's.
        """
        if any(isinstance(names, str) for names in (inputs, outputs, targets)):
            raise invalid("inputs, outputs and targets are lists of names, as in inputs=['x:0']")
        graph = definitions.read_graph(source)
        # The names in a graph's library are unique only within that graph.
        library = graph_defs.to_library(
            graph, name, inputs, outputs, targets, container=container, prefix=f"{name}/"
        )
        return self.register(library)

    def function(self, function: Callable[..., Any]) -> "MeshFunction":
        """Wraps a `tf.function`, so that it runs on the mesh with the variables and tables it captures."""
        from fnmesh.tensorflow import MeshFunction

        return MeshFunction(self, function)

    def scope(self, name: str = "") -> "Scope":
        """A block in which TensorFlow and Keras build their variables on the mesh, not in this process."""
        from fnmesh.tensorflow import Scope

        return Scope(self, name)

    def profile(self, path: str | os.PathLike[str]) -> Profile:
        """A block whose calls are written to `path`, as a trace for Perfetto."""
        return Profile(self._connection, path)

    def parallel(self, devices: Sequence[str | ParallelDevice]) -> ParallelDevice:
        """Groups devices, on any workers, into one."""
        return ParallelDevice(self, devices)

    def load(
        self,
        path_or_url: str | os.PathLike[str],
        *,
        name: str | None = None,
        replace: bool = False,
        warmup: uploads.WarmUp | None = None,
        progress: uploads.Progress | None = None,
    ) -> Model:
        """Loads a SavedModel, or the newest in a folder of versions. A path is uploaded; a URL is not.

        With `replace`, it takes the place of a model of its name in one step, once it is whole and the
        `warmup` calls, `{signature: inputs}`, have succeeded. `progress(done, total)` is told of bytes.
        """
        request = uploads.load_request(path_or_url, warmup or {})
        request.namespace, request.call_id = self.namespace, self._connection.new_call_id()
        request.name, request.replace = name or "", replace
        return Model(self, uploads.load(self._connection, self._connection.bulk_channel, request, progress))

    def save(self, prefix: str | os.PathLike[str]) -> list[str]:
        """Has the coordinator write the variables, as they are at one moment, and returns their names."""
        response = self._checkpoint("Save", prefix)
        if response.skipped:
            warnings.warn(
                f"the checkpoint leaves out {', '.join(map(repr, response.skipped))}: "
                "it holds tensors, and those are tables or tensor lists",
                stacklevel=2,
            )
        return list(response.variables)

    def restore(self, prefix: str | os.PathLike[str]) -> list[str]:
        """Sets or creates a variable for every tensor of a checkpoint, or for none. Returns their names."""
        return list(self._checkpoint("Restore", prefix).variables)

    def call(
        self, name: str | Function, *args: Any, timeout: float | None = None, **options: Any
    ) -> list[Any]:
        """Runs a function as one transaction, and returns its results as arrays.

        A call with the `call_id` of an earlier one joins it, or gets its outcome. With `keep`, the results
        stay on the workers, as `RemoteTensor`s. `attrs` gives the attributes of a polymorphic function.
        With `strict_placement`, a request for a device that is absent fails.
        """
        return self._caller.run(self._call_request(name, **options), args, self._results, timeout)

    def submit(
        self, name: str | Function, *args: Any, timeout: float | None = None, **options: Any
    ) -> CallFuture[list[Any]]:
        """Like `call`, but returns a future at once. Its `cancel()` also stops a call that is running."""
        return self._caller.start(
            self._call_request(name, **options), args, self._results, timeout, copy=True
        )

    def run_op(
        self,
        op: str,
        /,
        *args: Any,
        device: str = "",
        timeout: float | None = None,
        keep: bool = False,
        **attrs: Any,
    ) -> list[Any]:
        """Runs one op like a function. Its other keywords are attributes, and a list argument is a list."""
        return self._caller.run(*self._op_call(op, args, attrs, device, keep), timeout)

    # For the handles and the asyncio client.

    def _call_request(
        self,
        name: str | Function,
        *,
        call_id: str | None = None,
        keep: bool = False,
        attrs: Mapping[str, Any] | None = None,
        strict_placement: bool = False,
    ) -> pb.CallRequest:
        return pb.CallRequest(
            function=name if isinstance(name, str) else name.name,
            call_id=call_id,
            keep_results=keep,
            client_id=self._connection.client_id if keep else None,
            attrs=attrs and {key: to_attr_value(value) for key, value in attrs.items()},
            strict_placement=strict_placement,
        )

    def _op_call(
        self, op: str, args: Sequence[Any], attrs: Mapping[str, Any], device: str = "", keep: bool = False
    ) -> Order[list[Any]]:
        definition, flat = single_ops.wrap(op, args, attrs, device)
        request = self._call_request("", keep=keep)
        request.definition.CopyFrom(definition)
        return request, flat, self._results

    def _differentiate(
        self, name: str, mode: "pb.DifferentiateRequest.Mode", wrt: Sequence[int] = ()
    ) -> Function:
        request = pb.DifferentiateRequest(
            namespace=self.namespace,
            call_id=self._connection.new_call_id(),
            function=name,
            mode=mode,
            wrt=wrt,
        )
        return Function(self, self._caller.change(MESH["Differentiate"], request).signature)

    def _checkpoint(self, method: str, prefix: str | os.PathLike[str]) -> Any:
        request = pb.CheckpointRequest(
            namespace=self.namespace, call_id=self._connection.new_call_id(), prefix=uploads.locate(prefix)
        )
        return self._caller.change(MESH[method], request)

    def _list(self, method: str, name: str) -> Any:
        return self._connection.request(MESH[method], pb.ListRequest(namespace=self.namespace, name=name))

    def _results(self, response: pb.CallResponse, arrays: list[Tensor]) -> list[Any]:
        return arrays or [RemoteTensor(self, value.remote) for value in response.results]


def connect(
    address: str,
    *,
    namespace: str = "default",
    token: str | None = None,
    tls: TLS | bool | str | os.PathLike[str] | None = None,
) -> Mesh:
    """Connects to a running coordinator. The token defaults to FNMESH_TOKEN.

    `tls` is True to trust the system's authorities, the path of one to trust, or a `fnmesh.TLS`.
    """
    if not isinstance(tls, TLS):
        tls = TLS(None if tls is True else tls) if tls else None
    connection = Connection(
        address, namespace, os.environ.get(rpc.TOKEN_VARIABLE) if token is None else token, tls
    )
    try:
        connection.request(MESH["ListWorkers"], pb.ListWorkersRequest(), _FIRST_CONTACT_SECONDS)
    except Error:
        connection.close()
        raise
    return Mesh(connection)
