"""A packed variable as one argument of a function that runs once."""

import numpy as np
from grpc import StatusCode

import fnmesh
from tests.parallel.support import fails, values


def read_on(task, variable):
    with fnmesh.device(f"/task:{task}"):
        return variable.read()


def test_each_read_gets_the_component_on_its_own_device():
    @fnmesh.trace
    def total(packed):
        return read_on(0, packed) + read_on(1, packed) + read_on(2, packed)

    with fnmesh.local(workers=3) as mesh:
        device = mesh.parallel([f"/task:{task}" for task in range(3)])
        parts = [mesh.variable(f"v{task}", np.float32(task + 1), f"/task:{task}") for task in range(3)]
        packed = device.pack(parts)
        assert total(packed) == 6
        assert device.unpack(packed) == parts
        assert values(fnmesh.all_reduce(packed, "mean")) == [2, 2, 2]


def test_it_is_resolved_inside_loops_branches_and_calls(mesh, pair):
    packed = pair.variable("v", pair.pack([1, 100]))

    @fnmesh.trace
    def bump(task_one):
        def on(task):
            with fnmesh.device(f"/task:{task}"):
                packed.assign_add(1)
                return packed.read()

        return fnmesh.cond(task_one, lambda: on(1), lambda: on(0))

    @fnmesh.trace
    def run(steps):
        return fnmesh.while_loop(
            lambda i, _: i < steps, lambda i, total: (i + 1, total + bump(i % 2 == 1)), (0, 0)
        )[1]

    assert run.on(mesh)(3) == 2 + 101 + 3
    assert values(packed) == [3, 101]


def test_an_unplaced_node_reads_the_first_component_and_writes_all(mesh, pair):
    @fnmesh.trace
    def step(packed):
        packed.assign_add(10)
        return packed.read()

    packed = pair.variable("v", pair.pack([1, 2]))
    function = mesh.register(step.build(packed).library)
    assert function(packed) == [11]
    assert values(packed) == [11, 12]
    writes = [node.device for node in function.explain(packed).nodes if node.op == "AssignAddVariableOp"]
    assert tuple(writes) == pair.devices


def test_assign_and_delete(mesh, trio):
    packed = trio.variable("v", np.zeros(2, np.int32))
    packed.assign(np.array([1, 2], np.int32))
    assert values(packed) == [[1, 2]] * 3
    packed.assign(trio.pack([[1, 1], [2, 2], [3, 3]]))
    with fails("shape"):
        packed.assign(trio.pack([[0, 0], [0, 0], [0]]))
    assert values(packed) == [[1, 1], [2, 2], [3, 3]]
    packed.delete()
    assert not mesh.variables


def test_a_taken_name_leaves_no_component_behind(mesh, pair):
    mesh.variable("v/1", 0)
    with fails("already named", StatusCode.ALREADY_EXISTS):
        pair.variable("v", 0)
    assert list(mesh.variables) == ["v/1"]


def test_misuse(mesh, pair):
    alone = mesh.parallel(["/task:0"]).variable("v", np.int32(1))
    with fails("has no component"):
        fnmesh.trace(lambda packed: read_on(1, packed))(alone)
    with fails("must be a variable on that device"):
        pair.pack([*alone.components, *alone.components])
    with fails("must be a tensor"):
        mesh.register(fnmesh.trace(lambda x: x).build(1).library)(alone)
