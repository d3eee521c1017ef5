from pathlib import Path

import numpy as np
import pytest

import fnmesh
from tests.functions import FLOAT, fails, function, node, unary

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
PICKY = """
import dataclasses, pathlib, sys
from fnmesh_graph import plugins

log = pathlib.Path(__file__).with_name("log")

@plugins.optimizer(create=set, destroy=lambda seen: log.write_text(" ".join(sorted(seen))))
def picky(graph, seen):
    name = graph.nodes[0].origin.function
    if name in seen:
        raise RuntimeError(f"invoked twice for {name}")
    if name == "exits":
        sys.exit(3)
    if name == "mangles":
        return dataclasses.replace(graph, nodes=())
    seen.add(name)
    return graph
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a package that announces its plugin through an entry point."""
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "picky.py").write_text(PICKY)
    (folder / "picky-1.dist-info").mkdir()
    (folder / "picky-1.dist-info/METADATA").write_text("Name: picky\nVersion: 1\n")
    (folder / "picky-1.dist-info/entry_points.txt").write_text("[fnmesh.plugins]\npicky = picky\n")
    return folder


@pytest.fixture(scope="module")
def mesh(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{folder}:{EXAMPLES / 'plugins'}")
        mesh = fnmesh.local(plugins=["fold_negations", "swish", "soft_threshold"])
    with mesh:
        yield mesh
        called = set(mesh.functions) - {"exits", "mangles"}
    assert set((folder / "log").read_text().split()) == called


def test_an_optimizer_runs_once_and_on_the_main_function_alone(mesh):
    add = mesh.register(EXAMPLES / "variable_add.pbtxt")
    second, first = mesh.variable("second", 2.0, "/task:1"), mesh.variable("first", 0.0, "/task:0")
    assert [add(1, second), add(1, second), add(1, first)] == [[9], [12], [3]]
    assert (add(1, second, keep=True)[0].read(), second.read()) == (15, 5)


@pytest.mark.parametrize(("name", "message"), [("exits", "SystemExit"), ("mangles", "made by no node")])
def test_a_plugin_that_fails_gives_the_caller_an_error(mesh, name, message):
    with fails("INTERNAL", f"picky.picky failed.*{message}"):
        mesh.register(unary(name))(1)


def test_the_example_optimizer(mesh):
    nodes = node("a", "Neg", "x"), node("b", "Neg", "a:y:0"), node("c", "Sqrt", "b:y:0")
    folded = mesh.register(function("folded", *nodes, result="c:y:0"))
    assert ([each.op for each in folded.explain().nodes], folded(4)) == (["Sqrt"], [2])


def test_the_example_expansion(mesh):
    swish = mesh.register(unary("swish", "Swish", device="/task:1"))
    assert [(each.op, "task:1" in each.device) for each in swish.explain().nodes] == [
        ("Sigmoid", True),
        ("Mul", True),
    ]
    np.testing.assert_allclose(swish(2)[0], 2 / (1 + np.exp(-2)), rtol=1e-6)


@pytest.mark.parametrize("repeats", [1, 2_000_000])
def test_the_example_kernel_on_both_backends(mesh, repeats):
    shrink = mesh.register(
        unary("shrink", "SoftThreshold", attrs=FLOAT + ' attr { key: "threshold" value { f: 1 } }')
    )
    np.testing.assert_array_equal(
        shrink(np.tile(np.float32([-3, 0.5, 2]), repeats))[0], np.tile([-2, 0, 1], repeats)
    )


def test_a_plugin_that_cannot_be_imported_is_named():
    with fails("FAILED_PRECONDITION", "plugin 'no_such_plugin'"):
        fnmesh.local(plugins=["no_such_plugin"])
