"""A worker and a journal in memory, and the functions that the simulation calls."""

from collections import deque
from types import SimpleNamespace

import numpy as np

import fnmesh
from fnmesh import op
from fnmesh_graph import ops, portable
from fnmesh_graph.graph import Ref
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import Error, failed_precondition
from fnmesh_protos.transport import link_versions, rpc
from fnmesh_protos.v1.link_pb2 import Failed, Join, Kernel, Message
from fnmesh_storage.journal import Append, Put
from fnmesh_storage.journal.base import Summary

INT = np.dtype(np.int64)
MODULUS = 1_000_003
MISSING = None


def next_value(value, tag):
    """Folds a call's tag into a variable, so that its value shows which calls wrote it, and in what order."""
    return (value * 31 + tag) % MODULUS


def _read(state):
    if state is MISSING:
        raise failed_precondition("the variable has no value")
    return [state]


KERNELS = {
    "ReadVariableOp": _read,
    "AssignVariableOp": lambda state, value: [value],
    "DestroyResourceOp": lambda state: [MISSING],
    ops.ADOPT: lambda destination, state: [state],
    "Identity": lambda x: [x],
    "Mul": lambda x, y: [x * y],
    "AddV2": lambda x, y: [x + y],
    "FloorMod": lambda x, y: [x % y],
}
WRITES = {"AssignVariableOp": ["resource"], "DestroyResourceOp": ["resource"], ops.ADOPT: ["resource"]}


def library_of(writes, names=()):
    """Returns a function that reads some variables, returns what it read, and updates those that it `writes`.

    It opens the variables in `names` itself, and takes the others after its tag.
    """

    def step(tag, *passed):
        handles = [*passed, *(op.VarHandleOp(dtype=INT, shape=(), shared_name=name) for name in names)]
        values = [op.ReadVariableOp(handle, dtype=INT) for handle in handles]
        for handle, value, is_written in zip(handles, values, writes):
            if is_written:
                op.AssignVariableOp(handle, next_value(value, tag))
        return values

    variable = SimpleNamespace(dtype=INT, assign=None, mesh=None)
    return fnmesh.trace(step).build(np.int64(0), *[variable] * (len(writes) - len(names))).library


class NotReceivedError(Exception):
    pass


class FakeWorker:
    """One process of a worker. It interprets the real plans, and its messages keep their order each way."""

    def __init__(self, name, wires):
        self.name, self.wires = name, wires
        self.values, self.plans, self.running, self.prepared = {}, {}, {}, {}
        self.inbox, self.outbox = deque(), deque()
        self.has_crashed = self.is_frozen = False

    def join(self):
        kernels = [
            Kernel(op=name, writes=WRITES.get(name, ())) for name in (*KERNELS, "Const", "VarHandleOp")
        ]
        return Join(link=link_versions.OWN, name=self.name, devices=["device:CPU:0"], kernels=kernels)

    def receive(self):
        message, values = self.inbox.popleft()
        match message.WhichOneof("content"):
            case "install":
                self.plans[message.install.plan] = message.install
            case "forget":
                del self.plans[message.forget]
            case "run":
                self.running[message.run.attempt] = message.run, self.plans[message.run.plan], values
            case "commit":
                self.values |= self.prepared.pop(message.commit, {})
                self.values = {number: value for number, value in self.values.items() if value is not MISSING}
            case "abort":
                self.running.pop(message.abort, None)
                self.prepared.pop(message.abort, None)

    def compute(self, attempt):
        """Runs an attempt and reports, unless it needs a tensor that its peer has yet to send."""
        run, install, tensors = self.running[attempt]
        (component,) = install.components
        inputs = [*tensors, *map(self.values.get, run.resources)]
        try:
            outputs = self._evaluate(
                portable.decode(component.graphs), [inputs[i] for i in component.args], attempt
            )
        except NotReceivedError:
            return
        except Error as error:
            self.fail(attempt, error, retry=False)
            return
        ordered = [value for _, value in sorted(zip(component.results, outputs), key=lambda pair: pair[0])]
        count = len(ordered) - len(install.written)
        message, values = Message(done={"attempt": attempt, "awaits_commit": True}), ordered[:count]
        self.prepared[attempt] = dict(zip((run.resources[i] for i in install.written), ordered[count:]))
        for number, state in self.prepared[attempt].items():
            message.done.writes.add(
                resource=number, dtype=0 if state is MISSING else dtypes.to_enum(INT), size=8
            )
            values += [np.zeros(0) if state is MISSING else state] if run.send_writes else []
        del self.running[attempt]
        self.outbox.append((message, [np.asarray(value) for value in values]))

    def fail(self, attempt, error, retry):
        del self.running[attempt]
        self.outbox.append(
            (Message(failed=Failed(attempt=attempt, failure=rpc.to_failure(error), retry=retry)), [])
        )

    def _evaluate(self, graph, args, attempt):
        values = {Ref(arg.name): value for arg, value in zip(graph.args, args)}
        for node in graph.nodes:
            inputs = [values[ref] for ref in node.inputs]
            if node.op == ops.STAGE:
                outputs = self._evaluate(node.bodies[0], inputs, attempt)
            elif node.op == ops.SEND:
                self.wires[attempt, node.attrs["channel"]], outputs = inputs, []
            elif node.op == ops.RECEIVE:
                if (outputs := self.wires.get((attempt, node.attrs["channel"]))) is None:
                    raise NotReceivedError
            else:
                outputs = (
                    [tensors.from_proto(node.attrs["value"])]
                    if node.op == "Const"
                    else KERNELS[node.op](*inputs)
                )
            values.update(zip(node.outputs, outputs))
        return [values[ref] for ref in graph.results]


class FakeJournal:
    def __init__(self):
        self._records = {}

    def write(self, writes):
        for write in writes:
            before = self._records.pop(write.key, [])
            if isinstance(write, Put | Append):
                record = np.frombuffer(b"".join(write.data), np.uint8)
                self._records[write.key] = [*before, record] if isinstance(write, Append) else [record]

    def keys(self, prefix):
        return [key for key in self._records if key.startswith(prefix)]

    def records(self, key):
        return self._records.get(key, [])

    def scan(self, prefix):
        return [record for key in self.keys(prefix) for record in self._records[key]]

    def summaries(self, prefix, size):
        return [Summary(key, self._records[key][-1][:size].tobytes(), 0) for key in self.keys(prefix)]
