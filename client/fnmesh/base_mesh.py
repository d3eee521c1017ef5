"""What a client can ask of a mesh. The blocking and the asyncio clients both get their methods from here."""

import copy
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fnmesh import definitions
from fnmesh.handles import loading, requests, single_ops, variables
from fnmesh.handles.functions import Function
from fnmesh.handles.listings import Listing
from fnmesh.handles.models import Model
from fnmesh.handles.remote_tensors import RemoteTensor
from fnmesh.handles.variables import VariableHandle
from fnmesh.parallel import ParallelDevice
from fnmesh.reports.profiles import Profile
from fnmesh.steps import Steps, waits
from fnmesh.transport.base import Transport
from fnmesh_graph import graph_defs
from fnmesh_protos import tensors
from fnmesh_protos.errors import failed_precondition, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.graph_pb2 import GraphDebugInfo
from fnmesh_protos.v1 import mesh_pb2 as pb

V = TypeVar("V", bound=VariableHandle)
F = TypeVar("F", bound=Function)
M = TypeVar("M", bound=Model)
D = TypeVar("D", bound=ParallelDevice)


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
    heir: str  # its replacement, which runs the nodes that ask for it
    variables: int  # how many were moved, and their bytes
    bytes: int


class BaseMesh(Generic[V, F, M, D]):
    """A connection to a coordinator, within one namespace."""

    is_async = False
    address: str
    namespace: str
    # The classes of its handles.
    _variable: type[V]
    _function: type[F]
    _model: type[M]
    _parallel_device: type[D]

    @property
    def transport(self) -> Transport:
        """The way to the coordinator, for fnmesh's own handles."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<fnmesh.Mesh at {self.address}, namespace {self.namespace!r}>"

    @waits
    def workers(self) -> Steps[list[Worker]]:
        listed = (yield self.transport.request("ListWorkers", pb.ListWorkersRequest())).workers
        return [
            Worker(
                w.name, w.pid, w.alive, tuple(w.devices), w.memory_used, w.memory_limit or None, w.draining
            )
            for w in listed
        ]

    @waits
    def cluster_spec(self) -> Steps[dict[str, list[str]]]:
        """Returns the addresses of each job's tasks, as `tf.train.ClusterSpec` takes them."""
        if not (jobs := (yield self.transport.request("ListWorkers", pb.ListWorkersRequest())).jobs):
            raise failed_precondition(
                "the mesh has no tasks for TensorFlow's client; start it with tensorflow=True or --tensorflow"
            )
        return {job.name: list(job.addresses) for job in jobs}

    @waits
    def drain(self, worker: str | Worker) -> Steps[Drained]:
        """Moves a worker's variables, of every namespace, to the others and retires it. Calls go on."""
        request = pb.DrainRequest(worker=worker if isinstance(worker, str) else worker.name)
        done = yield self.transport.change("Drain", request)
        return Drained(done.worker, done.heir, done.variables, done.bytes)

    @property
    def functions(self) -> Listing[F]:
        return Listing(self, "Functions", lambda info: self._function(self, info.signature))

    @property
    def variables(self) -> Listing[V]:
        return Listing(self, "Variables", lambda info: self._variable(self, info))

    @property
    def models(self) -> Listing[M]:
        return Listing(self, "Models", lambda info: self._model(self, info))

    @waits
    def variable(
        self,
        name: str,
        value: Any,
        device: str | Sequence[str] | None = None,
        *,
        shards: int = 1,
        beside: VariableHandle | str | None = None,
    ) -> Steps[V]:
        """Creates a variable: on the worker with the most room, unless `device` says where.

        `shards` splits its rows among that many workers, and `device` may then list them. `beside` is a
        variable whose device it takes, and whose shards if the two have as many rows.
        """
        new = variables.new_variable(name, device, shards, beside)
        return self._variable(self, (yield variables.create(self.transport, new, value)))

    @waits
    def register(self, source: definitions.Source, *, debug_info: GraphDebugInfo | None = None) -> Steps[F]:
        """Adds a FunctionDef, or all of a FunctionDefLibrary, and returns the last function."""
        library = yield self.transport.compute(lambda: definitions.read_library(source))
        if not library.function and not library.gradient:
            raise invalid("the library holds no function")
        request = pb.RegisterRequest(library=library)
        if debug_info is not None:
            request.debug_info.ParseFromString(debug_info.SerializeToString())
        yield self.transport.change("Register", request)
        if not library.function:
            name = library.gradient[-1].function_name
            return (yield from self.functions.fetch(self.transport, name))[name]
        return self._function(self, copy.deepcopy(library.function[-1].signature))

    @waits
    def register_graph(
        self,
        source: definitions.Source,
        *,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        targets: Sequence[str] = (),
        container: str = "",
    ) -> Steps[F]:
        """Cuts a GraphDef into a function from the tensors `inputs` to the tensors `outputs`.

        `targets` are nodes to run for their effects. The graph's variables are the namespace's, by their
        names, so one cut can initialize what another uses. `container` goes before those names, to
        keep one graph's variables apart from another's.
        """
        if any(isinstance(names, str) for names in (inputs, outputs, targets)):
            raise invalid("inputs, outputs and targets are lists of names, as in inputs=['x:0']")

        def cut() -> Any:
            # The names in a graph's library are unique only within that graph.
            graph = definitions.read_graph(source)
            return graph_defs.to_library(
                graph, name, inputs, outputs, targets, container=container, prefix=f"{name}/"
            )

        function: F = yield self.register((yield self.transport.compute(cut)))
        return function

    def profile(self, path: str | os.PathLike[str]) -> Profile:
        """Returns a block whose calls are written to `path`, as a trace for Perfetto."""
        return Profile(self, path)

    @waits
    def parallel(self, devices: Sequence[str | ParallelDevice]) -> Steps[D]:
        """Groups devices, on any workers, into one."""
        return self._parallel_device(self, devices, (yield self.workers()))

    @waits
    def load(
        self,
        path_or_url: str | os.PathLike[str],
        *,
        name: str | None = None,
        replace: bool = False,
        warmup: loading.WarmUp | None = None,
        progress: loading.Progress | None = None,
        replicas: int = 1,
        batching: Mapping[str, Any] | None = None,
        watch: bool = False,
    ) -> Steps[M]:
        """Loads a SavedModel, or the newest in a folder of versions. A path is uploaded; a URL is not.

        With `replace`, it takes the place of a model of its name in one step, once it is whole and the
        `warmup` calls, `{signature: inputs}`, have succeeded. `progress(done, total)` is told of bytes.

        A model that only reads can have several `replicas`, each on its own worker. With `batching`, which
        holds TensorFlow Serving's batching parameters, its concurrent calls run together. With `watch`, the
        coordinator reads the folder itself, and loads each new version that appears in it.
        """
        if not 1 <= replicas < 1 << 31:
            raise invalid(
                f"a model needs at least one replica, and at most one on each worker, not {replicas}"
            )
        request = yield self.transport.compute(lambda: loading.load_request(path_or_url, warmup or {}, watch))
        request.name, request.replace, request.replicas = name or "", replace, replicas
        if batching is not None:
            request.batching.CopyFrom(loading.batching_parameters(batching))
        info = yield from loading.load(self.transport, request, progress)
        for key, reason in sorted(info.refused_signatures.items()):
            warnings.warn(
                f"the signature {key!r} of {info.name!r} was left out: {reason.message}", stacklevel=4
            )
        return self._model(self, info)

    @waits
    def save(self, prefix: str | os.PathLike[str]) -> Steps[list[str]]:
        """Has the coordinator write the variables, as they are at one moment, and returns their names."""
        response = yield self.transport.change("Save", pb.CheckpointRequest(prefix=loading.locate(prefix)))
        if response.skipped:
            warnings.warn(
                f"the checkpoint leaves out {', '.join(map(repr, response.skipped))}: "
                "it holds tensors, and those are tables or tensor lists",
                stacklevel=4,
            )
        return list(response.variables)

    @waits
    def restore(self, prefix: str | os.PathLike[str]) -> Steps[list[str]]:
        """Sets or creates a variable for every tensor of a checkpoint, or for none. Returns their names."""
        request = pb.CheckpointRequest(prefix=loading.locate(prefix))
        return list((yield self.transport.change("Restore", request)).variables)

    @waits
    def call(
        self, /, name: str | Function, *args: Any, timeout: float | None = None, **options: Any
    ) -> Steps[Any]:
        """Runs a function as one transaction, and returns its results as a list of arrays.

        A call with the `call_id` of an earlier one joins it, or gets its outcome. With `keep`, the results
        stay on the workers, as `RemoteTensor`s. `attrs` gives the attributes of a polymorphic function.
        With `strict_placement`, a request for a device that is absent fails.
        """
        request = requests.call_request(transport := self.transport, name, **options)
        return (yield transport.call(request, args, self._results, timeout))

    def submit(self, name: str | Function, *args: Any, timeout: float | None = None, **options: Any) -> Any:
        """Starts a call, and returns a future at once. Its `cancel()` also stops a call that is running."""
        request = requests.call_request(transport := self.transport, name, **options)
        return transport.submit(request, args, self._results, timeout)

    @waits
    def run_op(
        self,
        op: str,
        /,
        *args: Any,
        device: str = "",
        timeout: float | None = None,
        keep: bool = False,
        **attrs: Any,
    ) -> Steps[Any]:
        """Runs one op like a function. Its other keywords are attributes, and a list argument is a list."""
        definition, flat = single_ops.wrap(op, args, attrs, device)
        request = requests.call_request(self.transport, definition, keep=keep)
        return (yield self.transport.call(request, flat, self._results, timeout))

    @waits
    def read(self, tensor: RemoteTensor, *, timeout: float | None = None) -> Steps[Any]:
        """Fetches the value of a result that was left on a worker."""
        request = pb.CallRequest(read_tensor=tensor._as_value().remote.id)
        return (yield self.transport.call(request, [], requests.first_result, timeout))

    def _open_snapshot(self, which: Iterable[VariableHandle]) -> Any:
        refs = [pb.VariableRef(name=variable.name, id=variable.info.id) for variable in which]
        return self.transport.open(
            "Snapshot", pb.SnapshotRequest(namespace=self.namespace, variables=refs), "files"
        )

    @waits
    def _next_block(self, snapshot: Any) -> Steps[tuple[str, int, Tensor] | None]:
        block = yield self.transport.next_message(snapshot)
        return None if block is None else (block.variable, block.start, tensors.from_proto(block.rows))

    def _results(self, response: pb.CallResponse, arrays: list[Tensor]) -> list[Any]:
        return arrays or [RemoteTensor(self, value.remote) for value in response.results]
