"""Too much of anything is refused with a clear error, and leaves the mesh working."""

import numpy as np
import pytest
from google.protobuf import text_format

import fnmesh
from fnmesh import op
from fnmesh_graph import limits as graph_limits
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.tf.graph_pb2 import FunctionDef, FunctionDefLibrary
from fnmesh_protos.tf.tensor_pb2 import TensorProto
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_server import limits
from tests.server.functions import ONE, move, move_through_gate, register
from tests.server.support import FIRST, PATIENCE, SECOND, eventually, long_test, refused, resident

MIB = 1 << 20
FLOAT, STRING = dtypes.to_enum(np.dtype(np.float32)), dtypes.to_enum(dtypes.STRING)


def declared(dtype, *shape, **values):
    return pb.Value(tensor=TensorProto(dtype=dtype, tensor_shape=tensors.shape_to_proto(shape), **values))


def chunked(size, *shape):
    return pb.Value(chunked=pb.ChunkedTensor(dtype=FLOAT, shape=shape, size=size))


def one_node(name, node_op):
    return text_format.Parse(
        f"""signature {{
              name: "{name}" input_arg {{ name: "x" type: DT_FLOAT }}
              output_arg {{ name: "y" type: DT_FLOAT }}
            }}
            node_def {{ name: "n" op: "{node_op}" input: "x" }}
            ret {{ key: "y" value: "n:y:0" }}""",
        FunctionDef(),
    )


def negations(count):
    definition = one_node(f"chain_{count}", "Neg")
    del definition.node_def[:]
    for i in range(count):
        node = definition.node_def.add(name=f"n{i}", op="Neg", input=[f"n{i - 1}:y:0" if i else "x"])
        node.attr["T"].type = FLOAT
    definition.ret["y"] = f"n{count - 1}:y:0"
    return definition


@pytest.mark.parametrize(
    ("value", "code"),
    [
        (declared(FLOAT, 1 << 40, float_val=[1]), "RESOURCE_EXHAUSTED"),
        (declared(FLOAT, limits.MAX_REPEATED_BYTES // 2, float_val=[1]), "RESOURCE_EXHAUSTED"),
        (declared(STRING, MIB, string_val=[bytes(MIB)]), "RESOURCE_EXHAUSTED"),
        (declared(FLOAT, 1 << 40, 1 << 40), "INVALID_ARGUMENT"),
        (declared(FLOAT, -1), "INVALID_ARGUMENT"),
        (declared(FLOAT, *[1] * (tensors.MAX_RANK + 1)), "INVALID_ARGUMENT"),
        (chunked(4 * limits.MAX_CALL_BYTES, limits.MAX_CALL_BYTES), "RESOURCE_EXHAUSTED"),
        (chunked(4, 1 << 40), "INVALID_ARGUMENT"),
    ],
    ids=range(8),
)
def test_a_small_message_cannot_declare_an_enormous_tensor(mesh, value, code):
    request = pb.CallRequest(namespace=mesh.namespace, create_variable=pb.NewVariable(name="v"), args=[value])
    with refused(code):
        mesh.transport.request("Call", request)
    assert not mesh.variables


def test_long_names_and_ids_are_refused(mesh, accounts):
    with refused("INVALID_ARGUMENT", str(graph_limits.MAX_NAME_LENGTH)):
        mesh.variable("v" * (graph_limits.MAX_NAME_LENGTH + 1), 1)
    with refused("INVALID_ARGUMENT", str(limits.MAX_CALL_ID_LENGTH)):
        accounts.bind(move, ONE)(1, call_id="i" * (limits.MAX_CALL_ID_LENGTH + 1)).result()


def test_a_full_queue_refuses_calls_until_it_drains(server, mesh, accounts, gate):
    with server.connect(namespace=mesh.namespace) as crowd:
        name = register(mesh, move_through_gate, accounts.a, accounts.b, b"").name
        calls = [crowd.submit(name, accounts.a, accounts.b, gate.path) for _ in range(limits.MAX_CALLS + 1)]
        with refused("RESOURCE_EXHAUSTED", "already in progress"):
            calls[-1].result(PATIENCE)
        assert not any(call.done() for call in calls[:-1])

    def has_drained():
        try:
            return accounts.read()
        except fnmesh.Error as error:
            assert error.code.name == "RESOURCE_EXHAUSTED"

    assert eventually(has_drained) == (100, 0)


@long_test
def test_a_client_can_fill_a_worker_again_and_again():
    with fnmesh.local(workers=1, memory=256 * MIB) as mesh:
        for size in (200, 245, 100, 245):
            variable = mesh.variable("large", np.ones(size * MIB, np.uint8))
            assert variable.read().size == size * MIB
            variable.delete()


def test_memory_bounds_a_worker_and_deleting_gives_it_back(mesh, accounts):
    def grow(a, b, size):
        a.assign_sub(ONE)
        op.AssignVariableOp(b, op.Fill(size, ONE))

    worker = mesh.workers()[1]
    large = mesh.variable("large", np.ones(200 * MIB, np.uint8), device=SECOND)
    holding = resident(worker.pid)
    assert mesh.workers()[1].memory_used == worker.memory_used + 200 * MIB
    with refused("RESOURCE_EXHAUSTED", "--memory"):
        mesh.variable("more", np.ones(60 * MIB, np.uint8), device=SECOND)
    with refused("RESOURCE_EXHAUSTED"):
        accounts.bind(grow, [1])([8 * MIB]).result()
    assert accounts.read() == (100, 0)

    large.delete()
    assert mesh.workers()[1].memory_used == worker.memory_used
    eventually(lambda: resident(worker.pid) < holding - 150 * MIB, 20)
    mesh.variable("more", np.ones(60 * MIB, np.uint8), device=SECOND).delete()


def test_an_op_cannot_make_a_tensor_beyond_the_workers_memory(mesh, accounts):
    def enormous(shape):
        with fnmesh.device(FIRST):
            return op.Cumsum(op.Fill(shape, 1.0), 0)

    with refused("RESOURCE_EXHAUSTED"):
        register(mesh, enormous, [1, 1])([1 << 20, 1 << 20])
    assert accounts.read() == (100, 0)


def test_deep_nesting_is_refused(mesh):
    depth = graph_limits.MAX_NESTING + 2
    callers = [one_node(f"level_{i}", f"level_{i - 1}" if i else "chain_1") for i in range(depth)]
    with pytest.raises(fnmesh.Error, match=str(graph_limits.MAX_NESTING)) as caught:
        mesh.register(FunctionDefLibrary(function=[negations(1), *callers]))(1.0)
    assert caught.value.code.name in ("RESOURCE_EXHAUSTED", "INVALID_ARGUMENT")


def test_endless_recursion_is_refused(mesh, accounts):
    with refused("RESOURCE_EXHAUSTED"):
        mesh.register(one_node("again", "again"))(1.0)
    assert accounts.read() == (100, 0)


@long_test
def test_too_many_nodes_are_refused(mesh):
    with refused("RESOURCE_EXHAUSTED", str(graph_limits.MAX_NODES)):
        mesh.register(negations(graph_limits.MAX_NODES + 1))


@long_test
def test_a_chain_of_100_000_nodes_runs(mesh):
    assert mesh.register(negations(100_001))(2.0) == [-2]
