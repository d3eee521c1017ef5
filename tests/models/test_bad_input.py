import shutil

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos.tf.saved_model_pb2 import SavedModel
from fnmesh_protos.v1 import mesh_pb2 as pb
from tests.models import exports
from tests.models.exports import v1
from tests.models.support import X, memory_used, wait_until
from tests.storage.support import LFS_POINTER, fails

GRAPH, INDEX, DATA = "saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"


@pytest.fixture(autouse=True)
def nothing_is_left(mesh):
    before = memory_used(mesh)
    yield
    assert not mesh.models
    wait_until(lambda: memory_used(mesh) <= before)


def halve(content):
    return content[: len(content) // 2]


def flip(position):
    def damage(content):
        changed = bytearray(content)
        changed[position] ^= 1
        return changed

    return damage


@pytest.mark.parametrize(
    ("name", "damage", "code", "message"),
    [
        (GRAPH, halve, "DATA_LOSS", "saved_model.pb is truncated or corrupt.*copy it again"),
        (GRAPH, lambda _: b"", "DATA_LOSS", "no meta graph"),
        (INDEX, halve, "DATA_LOSS", "variables.index"),
        (DATA, halve, "OUT_OF_RANGE", "truncated.*copy it again"),
        (DATA, flip(0), "DATA_LOSS", "checksum"),
        (DATA, flip(-1), "DATA_LOSS", "checksum"),
        *[(name, lambda _: LFS_POINTER, "FAILED_PRECONDITION", "git lfs pull") for name in (GRAPH, DATA)],
    ],
)
def test_a_damaged_file(mesh, copy, name, damage, code, message):
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with fails(code, message):
        mesh.load(copy)


def test_missing_files(mesh, copy):
    (copy / DATA).unlink()
    with fails("NOT_FOUND", "data-00000-of-00001.*all files were copied"):
        mesh.load(copy)
    shutil.rmtree(copy / "variables")
    with fails("NOT_FOUND", "with its variables folder"):
        mesh.load(copy)
    with fails("NOT_FOUND", "does not exist"):
        mesh.load(copy / "absent")


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_keras_file(mesh, tmp_path, name):
    (tmp_path / name).write_bytes(b"PK")
    with fails("INVALID_ARGUMENT", r"Keras file.*model\.export"):
        mesh.load(tmp_path / name)


def test_the_variables_of_another_model(mesh, tmp_path):
    wide, narrow = (exports.tables(tmp_path / str(columns), 1, 2, columns) for columns in (4, 3))
    shutil.copytree(wide / "variables", narrow / "variables", dirs_exist_ok=True)
    with fails("INVALID_ARGUMENT", r"has shape \[2, 4\], but the model's variable has \[2, 3\]"):
        mesh.load(narrow)


def test_corruption_in_the_last_block_of_the_last_variable(mesh, large, tmp_path):
    path = shutil.copytree(large, tmp_path / "large")
    (path / DATA).write_bytes(flip((60 << 20) - 1)((path / DATA).read_bytes()))
    with fails("DATA_LOSS", "checksum"):
        mesh.load(path)


def test_a_client_that_gives_up_or_loses_its_file(mesh, large, tmp_path):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mesh.load(large, progress=interrupt)
    path = shutil.copytree(large, tmp_path / "large")
    with fails("FAILED_PRECONDITION", "shrank during the load"):
        mesh.load(path, progress=lambda *_: (path / DATA).write_bytes(b""))


def test_only_the_ops_that_a_signature_needs_count(mesh, tmp_path):
    def build(needs_file):
        x = v1.placeholder(tf.string, [])
        content = tf.io.read_file(x)
        return {"x": x}, {"y": content if needs_file else x + "!"}

    mesh.load(exports.version_one(tmp_path / "pruned", lambda: build(False))).unload()
    with fails("UNIMPLEMENTED", "no kernel for ReadFile"):
        mesh.load(exports.version_one(tmp_path / "reading", lambda: build(True)))


def test_an_asset_cannot_lie_outside_the_folder(mesh, copy):
    model = SavedModel.FromString((copy / GRAPH).read_bytes())
    model.meta_graphs[0].asset_file_def.add(filename="../../secret")
    (copy / GRAPH).write_bytes(model.SerializeToString())
    with fails("PERMISSION_DENIED", "does not stay within its folder"):
        mesh.load(copy)


def test_wrong_signatures_and_inputs(mesh, doubler):
    model = mesh.load(doubler)
    serve = model.signatures["serving_default"]
    with fails("NOT_FOUND", "no signature 'predict'; use one of 'count', 'serving_default', 'spin'"):
        model.signatures["predict"]
    assert model.signatures.get("predict") is None
    with fails("INVALID_ARGUMENT", "has no input 'z', and needs the input 'x'; give x: float32"):
        serve(z=X)
    with fails("INVALID_ARGUMENT", r"\(x\) must be float32, but is float64"):
        serve(x=X.astype(np.float64))
    with fails("INVALID_ARGUMENT", r"\(x\) must have shape \[\?, 3\]"):
        serve(x=X[0])
    with fails("INVALID_ARGUMENT", "by name; call it with x="):
        serve(X)
    model.unload()


def test_a_private_namespace_cannot_be_named(mesh):
    with fails("INVALID_ARGUMENT", "control character"):
        mesh.transport.request("ListVariables", pb.ListRequest(namespace="\1abc"))
