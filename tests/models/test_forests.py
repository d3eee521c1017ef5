"""The SavedModels of decision forests. TensorFlow 2.21 with `ydf-tf` exports them, and is the judge."""

import shutil
from importlib.resources import files

import numpy as np
import pytest

import fnmesh
from fnmesh_graph.library import check_ops
from fnmesh_storage import model_functions
from fnmesh_storage.files import Access
from fnmesh_storage.saved_model import open_saved_model
from fnmesh_worker.kernels.registry import KERNELS, fixed_attrs
from tests import tf221
from tests.kernels.oracle import assert_same
from tests.server.support import refused

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("forests")
    tf221.run("-m", "tests.models.forest_exports", root)
    return root


def assert_as_recorded(model, folder, rows=slice(None)):
    with np.load(folder / "calls.npz") as recorded:
        arrays = {key: x.astype(object) if x.dtype.kind == "S" else x for key, x in recorded.items()}
    inputs = {key[3:]: x[rows] for key, x in arrays.items() if key.startswith("in/")}
    found = model.signatures["serving_default"](inputs)
    assert len(found) == len(arrays) - len(inputs)
    for name, y in found.items():
        assert_same(y, arrays[f"out/{name}"][slice(None) if name == "classes" else rows])


@pytest.mark.parametrize("name", ["binary", "classes", "regression", "slow", "one_class", "sets"])
def test_a_forest_gives_tensorflows_results(mesh, exports, name):
    model = mesh.load(exports / name)
    for rows in (slice(None), slice(2, 3), slice(0)):
        assert_as_recorded(model, exports / name, rows)


def test_a_forest_outlives_a_restart_and_its_files(exports, tmp_path):
    folder = shutil.copytree(exports / "binary", tmp_path / "binary")
    with fnmesh.local(workers=1, state=tmp_path / "state") as mesh:
        mesh.load(folder)
    shutil.rmtree(folder)
    with fnmesh.local(workers=1, state=tmp_path / "state") as mesh:
        assert_as_recorded(mesh.models["binary"], exports / "binary")


@pytest.mark.parametrize("file", ["nodes-*", "data_spec.pb"])
def test_a_damaged_forest_fails_the_load(mesh, exports, tmp_path, file):
    folder = shutil.copytree(exports / "binary", tmp_path / "binary")
    (damaged,) = (folder / "assets").glob(f"*{file}")
    damaged.write_bytes(damaged.read_bytes()[:50])
    with refused("DATA_LOSS", "decision forest cannot be read"):
        mesh.load(folder)
    assert not mesh.models


def test_the_table_of_signatures_is_fresh(exports):
    assert (exports / "signatures.txt").read_text() == (
        files("fnmesh_graph") / "forest_signatures.txt"
    ).read_text()


def test_workers_without_the_library_name_the_extra(exports):
    source = str(exports / "binary")
    with open_saved_model(Access([source]).folder(source)) as model:
        functions = model_functions.cut_model(model).everything().function
    kernels = {
        op: fixed_attrs(op) for op, kernel in KERNELS.items() if ".forests." not in kernel.function.__module__
    }
    with refused("UNIMPLEMENTED", r"pip install '\.\[forests\]'"):
        check_ops(functions, {function.signature.name: function for function in functions}.get, kernels)
