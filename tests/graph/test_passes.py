"""The passes on their own: no mesh, and no kernel runs."""

import numpy as np
import pytest

from fnmesh_graph import devices, limits, ops, portable
from fnmesh_graph.attrs import Callee
from fnmesh_graph.library import Entry, Library
from fnmesh_graph.passes.cut import cut
from fnmesh_graph.passes.inline import inline
from fnmesh_graph.passes.place import Home, place
from fnmesh_graph.passes.prune import prune
from fnmesh_graph.passes.resources import resolve
from fnmesh_graph.passes.verify import verify
from fnmesh_protos.tf.graph_pb2 import FunctionDef
from tests.functions import FLOAT, caller, fails, function, node, unary

DEVICES = [f"{devices.worker_name(task)}/device:CPU:0" for task in range(3)]
WRITES = {op: ["resource"] for op in ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")}


def inlined(*functions):
    library = Library({definition.signature.name: Entry(definition) for definition in functions})
    graph = prune(inline(Callee(functions[-1].signature.name), library.find))
    verify(graph)
    return graph


def tasks(*functions, strict=False):
    placed = place(inlined(*functions), [], DEVICES, strict=strict)
    return {each.name: DEVICES.index(each.device) for each in placed.nodes}


@pytest.mark.parametrize(
    ("request_", "soft", "strict"),
    [
        ("/job:worker/task:1", 1, 1),
        ("/device:CPU:0/task:2/job:worker/replica:0", 2, 2),
        ("/task:1/cpu:0", 1, 1),
        ("/task:1/device:CPU:*", 1, 1),
        ("/job:localhost/replica:0/task:0/device:CPU:0", 0, 0),
        ("/task:1/device:GPU:0", 1, None),
        ("/task:2/device:CPU:7", 2, None),
        ("/device:cpu:0", 0, None),
        ("/task:3", None, None),
        ("/job:ps", None, None),
        ("CPU:0", None, None),
        ("/junk", None, None),
    ],
)
def test_device_requests(request_, soft, strict):
    for is_strict, wanted in ((False, soft), (True, strict)):
        if wanted is None:
            with fails("INVALID_ARGUMENT", "device"):
                tasks(unary("f", device=request_), strict=is_strict)
        else:
            assert tasks(unary("f", device=request_), strict=is_strict) == {"n": wanted}


def test_unplaced_nodes_follow_their_data_or_else_their_consumer():
    nodes = (
        node("a", "Neg", "x"),
        node("b", "Neg", "a:y:0", device="/task:2"),
        node("c", "Neg", "b:y:0", device="/cpu:0"),
    )
    assert tasks(function("f", *nodes, result="c:y:0")) == {"a": 2, "b": 2, "c": 2}


def test_colocation_pulls_a_node_and_a_conflict_is_refused_only_when_strict():
    def colocated(device):
        attrs = FLOAT + ' attr { key: "_class" value { list { s: ["loc:@a", "loc:@nothing"] } } }'
        nodes = node("a", "Neg", "x", device="/task:1"), node("b", "Neg", "a:y:0", device="/task:2")
        return function("f", *nodes, node("c", "Neg", "b:y:0", attrs=attrs, device=device), result="c:y:0")

    assert tasks(colocated(""))["c"] == 1
    assert tasks(colocated("/task:0")) == {"a": 2, "b": 2, "c": 2}
    with fails("INVALID_ARGUMENT", "beside 'a'"):
        tasks(colocated("/task:0"), strict=True)


def test_a_partitioned_call_lends_its_device_and_a_direct_call_forces_it():
    callee = function("g", node("a", "Neg", "x"), node("b", "Neg", "a:y:0", device="/task:2"), result="b:y:0")
    types = " ".join(
        f'attr {{ key: "{key}" value {{ list {{ type: DT_FLOAT }} }} }}' for key in ("Tin", "Tout")
    )
    attrs = types + ' attr { key: "f" value { func { name: "g" } } }'
    partitioned = function(
        "f", node("c", "PartitionedCall", "x", attrs=attrs, device="/task:1"), result="c:output:0"
    )
    direct = function("f", node("c", "g", "x", attrs="", device="/task:1"), result="c:out:0")
    assert tasks(callee, partitioned) == {"c/a": 1, "c/b": 2}
    assert tasks(callee, direct) == {"c/a": 1, "c/b": 1}


@pytest.mark.parametrize("updates_are_placed", [False, True])
def test_no_weight_and_no_weights_gradient_travels_in_a_training_step(updates_are_placed):
    import tensorflow as tf

    from tests.traced import library_of, trace

    weights = [tf.Variable(tf.ones((8, 8))) for _ in range(4)]

    def step(x):
        with tf.GradientTape() as tape:
            for w in weights:
                x = tf.tanh(x @ w)
        for layer, (w, gradient) in enumerate(zip(weights, tape.gradient(x, weights))):
            with tf.device(f"/task:{layer // 2}" if updates_are_placed else ""):
                w.assign_sub(0.1 * gradient)

    concrete = trace(step, tf.TensorSpec([2, 8]))
    definitions = [FunctionDef.FromString(each.SerializeToString()) for each in library_of(concrete).function]
    resolved = resolve(inlined(*definitions), {}, WRITES)
    homes = [DEVICES[resource.key.position > 2] for resource in resolved.resources]
    components = cut(
        place(resolved.graph, [Home(home, 256) for home in homes], DEVICES), homes, homes, DEVICES[0]
    )
    sent = [each.reason for part in components.values() for each in part.graph.nodes if each.op == ops.SEND]
    shapes = [tuple(concrete.graph.get_tensor_by_name(name).shape) for name in sent]
    assert (2, 8) in shapes
    assert set(shapes) <= {(2, 8), ()}


def test_dead_nodes_go_and_control_results_stay():
    nodes = node("dead", "Neg", "x"), node("effect", "Abs", "x"), node("n", "Neg", "x", "^x")
    definition = function("f", *nodes, result="n:y", extra='control_ret { key: "e" value: "effect" }')
    assert [each.name for each in inlined(definition).nodes] == ["effect", "n"]


def test_a_long_chain_is_planned_without_recursion():
    count = 20_000
    definition = function("f", result=f"n{count}:y:0")
    for i in range(count, 0, -1):
        added = definition.node_def.add(
            name=f"n{i}", op="Neg", input=[f"n{i - 1}:y:0" if i > 1 else "x"], device=f"/task:{i // 100 % 2}"
        )
        added.attr["T"].type = 1
    components = cut(place(resolve(inlined(definition), {}, {}).graph, [], DEVICES), [], [], DEVICES[0])
    graphs = [portable.decode(portable.encode(part.graph)) for part in components.values()]
    assert sum(each.op == "Neg" for graph in graphs for each in graph.walk()) == count
    assert all(each.dtypes == (np.float32,) for graph in graphs for each in graph.walk() if each.op == "Neg")


def test_nesting_and_inlining_have_limits(monkeypatch):
    chain = [unary("f0"), *(caller(f"f{i + 1}", f"f{i}") for i in range(limits.MAX_NESTING))]
    assert len(inlined(*chain[:-1]).nodes) == 1
    with fails("RESOURCE_EXHAUSTED", "nested"):
        inlined(*chain)
    monkeypatch.setattr(limits, "MAX_NODES", 1000)
    doubling = [
        function(
            f"f{i + 1}",
            node("a", f"f{i}", "x", attrs=""),
            node("b", f"f{i}", "a:out:0", attrs=""),
            result="b:out:0",
        )
        for i in range(40)
    ]
    with fails("RESOURCE_EXHAUSTED", "1000 nodes"):
        inlined(unary("f0"), *doubling)
