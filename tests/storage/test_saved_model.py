import random
import shutil

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pool, text_format
from tensorflow.core.protobuf import saved_model_pb2 as their_saved_model
from tensorflow.core.protobuf import tensor_bundle_pb2 as their_bundle

from fnmesh_protos.errors import Error
from fnmesh_protos.model_files import files_to_upload
from fnmesh_protos.tf import bundle_pb2, saved_model_pb2
from fnmesh_storage.files import open_folder
from fnmesh_storage.saved_model import open_saved_model
from tests.storage.support import LFS_POINTER, fails

tf1 = tf.compat.v1
WEIGHT = "weight/.ATTRIBUTES/VARIABLE_VALUE"
DATA = "variables/variables.data-00000-of-00001"
FILES = ["saved_model.pb", "variables/variables.index", DATA, "assets/words.txt"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported")
    (path / "words.txt").write_text("a\nb\n")
    module = tf.Module()
    module.weight = tf.Variable([1.0, 2.0])
    words = tf.lookup.TextFileInitializer(str(path / "words.txt"), tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(words, -1)
    serve = tf.function(lambda word: {"y": tf.gather(module.weight, module.table.lookup(word))})
    tf.saved_model.save(module, path / "model", serve.get_concrete_function(tf.TensorSpec([], tf.string)))
    return path / "model"


@pytest.fixture
def model(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "model")


def check_exported(folder, version=None):
    with open_saved_model(folder) as model:
        assert (list(model.signatures), model.version) == (["serving_default"], version)
        assert list(model.signatures["serving_default"].inputs) == ["word"]
        nodes = {node.name for node in model.graph_def.node}
        (asset,) = model.assets
        assert {model.init_op, model.saver_def.restore_op_name, asset.tensor.partition(":")[0]} <= nodes
        assert (asset.filename, asset.size(), asset.read()) == ("words.txt", 4, b"a\nb\n")
        assert model.variables.read(WEIGHT).tolist() == [1, 2]


def edit(model, change):
    proto = their_saved_model.SavedModel.FromString((model / "saved_model.pb").read_bytes())
    change(proto)
    (model / "saved_model.pb").write_bytes(proto.SerializeToString())


@pytest.mark.parametrize("module", [bundle_pb2, saved_model_pb2])
def test_messages_have_tensorflows_names_and_numbers(module):
    pool = descriptor_pool.Default()
    assert pool is their_bundle.DESCRIPTOR.pool
    pending = list(module.DESCRIPTOR.message_types_by_name.values())
    for ours in pending:
        pending += [nested for nested in ours.nested_types if nested.name != "Home"]
        theirs = pool.FindMessageTypeByName(ours.full_name.replace("fnmesh.tf", "tensorflow"))
        for field in ours.fields:
            if field.name == "homes":  # fnmesh's own
                assert field.number not in theirs.fields_by_number
                continue
            twin = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.is_repeated) == (twin.number, twin.type, twin.is_repeated)
        for enum in ours.enum_types:
            twins = theirs.enum_types_by_name[enum.name].values
            assert {v.name: v.number for v in enum.values} == {v.name: v.number for v in twins}


def test_the_listed_files_of_the_newest_version_suffice_anywhere(exported, tmp_path, folder):
    for version in ("9", "010", "temp-11"):
        shutil.copytree(exported, tmp_path / "versions" / version)
    (tmp_path / "versions/12").write_text("a file is no version")
    names = files_to_upload(tmp_path / "versions")
    assert names == [f"010/{name}" for name in FILES]
    check_exported(open_folder(tmp_path / "versions"), version=10)
    for name in names:
        folder.replace(name, (tmp_path / "versions" / name).read_bytes())
    check_exported(folder, version=10)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_web_server_need_not_list_folders(exported, web, ranges):
    web.ranges = ranges
    shutil.copytree(exported, web.root / "ranker/3")
    check_exported(open_folder(f"{web.url}/ranker/3"))
    assert not any(path.endswith("/") for path in web.requests)
    with fails("NOT_FOUND", "version number"):
        open_saved_model(open_folder(f"{web.url}/ranker"))
    web.lists = True
    check_exported(open_folder(f"{web.url}/ranker"), version=3)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_text_with_an_object_graph_is_read(model, encoding, newline):
    proto = their_saved_model.SavedModel.FromString((model / "saved_model.pb").read_bytes())
    (model / "saved_model.pbtxt").write_text(text_format.MessageToString(proto), encoding, newline=newline)
    (model / "saved_model.pb").unlink()
    check_exported(open_folder(model))


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("collection", ["saved_model_main_op", "legacy_init_op"])
def test_tensorflow_1_collections_are_read(tmp_path, as_text, collection):
    (tmp_path / "words.txt").write_text("a\n")
    builder = tf1.saved_model.Builder(str(tmp_path / "model"))
    with tf.Graph().as_default(), tf1.Session() as session:
        session.run(tf1.Variable(3.0, name="w", use_resource=False).initializer)
        asset = tf.constant(str(tmp_path / "words.txt"), name="words")
        builder.add_meta_graph_and_variables(session, ["train"])
        builder.add_meta_graph(["serve", "tpu"])
        tf1.add_to_collection(collection, tf.no_op(name="start"))
        builder.add_meta_graph(["serve"], assets_collection=[asset])
    builder.save(as_text)
    with open_saved_model(open_folder(tmp_path / "model")) as model:
        assert (model.meta_graph.meta_info_def.tags, model.init_op) == (["serve"], "start")
        assert [(asset.tensor, asset.read()) for asset in model.assets] == [("words:0", b"a\n")]
        assert model.variables.read("w") == np.float32(3)


def test_a_model_without_variables_needs_no_checkpoint(tmp_path):
    double = tf.function(lambda x: x * 2).get_concrete_function(tf.TensorSpec([]))
    tf.saved_model.save(tf.Module(), tmp_path, double)
    assert open_saved_model(open_folder(tmp_path)).variables is None
    shutil.rmtree(tmp_path / "variables")
    assert open_saved_model(open_folder(tmp_path)).variables is None
    assert files_to_upload(tmp_path) == ["saved_model.pb"]


@pytest.mark.parametrize(
    ("files", "target", "code", "cure"),
    [
        ({}, "absent", "NOT_FOUND", "give the folder"),
        ({"notes.txt": b""}, "", "NOT_FOUND", "only 'notes.txt'"),
        ({"m.keras": b"PK"}, "m.keras", "INVALID_ARGUMENT", "model.export"),
        ({"m.keras": b"PK"}, "", "INVALID_ARGUMENT", "model.export"),
        ({"m.h5": b""}, "m.h5", "INVALID_ARGUMENT", "model.export"),
        ({"weights": b"\x89HDF\r\n"}, "weights", "INVALID_ARGUMENT", "Keras file"),
        ({"m.keras": LFS_POINTER}, "m.keras", "FAILED_PRECONDITION", "git lfs pull"),
        ({"checkpoint": b"", "c-1.index": b""}, "", "INVALID_ARGUMENT", "checkpoint.*tf.saved_model.save"),
        ({"c-1.index": b""}, "c-1.index", "INVALID_ARGUMENT", "checkpoint"),
        ({"variables.index": b""}, "", "INVALID_ARGUMENT", "folder above"),
        ({"frozen.pb": b""}, "frozen.pb", "INVALID_ARGUMENT", "register_graph"),
        ({"saved_model.pb": b""}, "saved_model.pb", "INVALID_ARGUMENT", "folder that holds it"),
        ({"m.tar.gz": b""}, "m.tar.gz", "INVALID_ARGUMENT", "unpack"),
        ({"saved_model.cpb": b""}, "", "UNIMPLEMENTED", "chunked"),
        ({"1/saved_model.pb": b"", "2/notes.txt": b""}, "", "NOT_FOUND", "newest version"),
    ],
)
def test_the_client_and_the_server_explain_a_wrong_path(tmp_path, files, target, code, cure):
    for name, content in files.items():
        open_folder(tmp_path).replace(name, content)
    with fails(code, cure):
        files_to_upload(tmp_path / target)
    with fails(code, cure):
        open_saved_model(open_folder(tmp_path / target))


@pytest.mark.parametrize("name", FILES)
def test_git_lfs_pointers_are_recognised(model, name):
    (model / name).write_bytes(LFS_POINTER)
    with fails("FAILED_PRECONDITION", f"{name} is a Git LFS pointer"):
        files_to_upload(model)
    with fails("FAILED_PRECONDITION", f"{name} is a Git LFS pointer"):
        check_exported(open_folder(model))


@pytest.mark.parametrize(("name", "code"), list(zip(FILES, ["DATA_LOSS", "DATA_LOSS", "OUT_OF_RANGE"])))
def test_truncated_files_are_refused_on_opening(model, name, code):
    content = (model / name).read_bytes()
    for size in (0, 2, len(content) // 2, len(content) - 1):
        (model / name).write_bytes(content[:size])
        with fails(code, f"^upload/{name} .*truncated.*copy it again"):
            open_saved_model(open_folder(model, label="upload"))


def test_missing_variables_are_refused_on_opening(model):
    (model / DATA).unlink()
    with fails("NOT_FOUND", DATA):
        open_saved_model(open_folder(model))
    shutil.rmtree(model / "variables")
    with fails("NOT_FOUND", "with its variables folder"):
        open_saved_model(open_folder(model))


def test_a_graph_must_be_tagged_for_serving(model):
    edit(model, lambda proto: proto.meta_graphs[0].meta_info_def.tags.__setitem__(0, "train"))
    with fails("NOT_FOUND", r"only \['train'\]"):
        open_saved_model(open_folder(model))


def test_assets_are_read_late_and_only_from_their_folder(model):
    (model / "assets/words.txt").unlink()
    with open_saved_model(open_folder(model)) as opened, fails("NOT_FOUND", "words.txt"):
        opened.assets[0].read()
    for name in ("../saved_model.pb", str(model / "saved_model.pb")):
        edit(
            model, lambda proto, name=name: setattr(proto.meta_graphs[0].asset_file_def[0], "filename", name)
        )
        with fails("PERMISSION_DENIED", "within its folder"):
            open_saved_model(open_folder(model))


def test_uploads_follow_links_but_not_in_circles(model, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/more.txt").touch()
    (model / "assets/x").symlink_to(tmp_path / "shared")
    (model / "assets/y").symlink_to(model / "assets")
    assert files_to_upload(model) == [*FILES, "assets/x/more.txt"]


@pytest.mark.parametrize("content", [b"meta_graphs {", b"\xff\xfe", b"unknown {" * 5000, b"meta_graphs: 3"])
def test_bad_text_is_refused(tmp_path, content):
    (tmp_path / "saved_model.pbtxt").write_bytes(content)
    with fails("DATA_LOSS", "saved_model.pbtxt"):
        open_saved_model(open_folder(tmp_path))


def test_mutated_graphs_open_or_fail_cleanly(model):
    content, generator, refused = (model / "saved_model.pb").read_bytes(), random.Random(3), 0
    for _ in range(200):
        damaged = bytearray(content)
        damaged[generator.randrange(len(damaged))] = generator.randrange(256)
        (model / "saved_model.pb").write_bytes(damaged)
        try:
            open_saved_model(open_folder(model)).close()
        except Error:
            refused += 1
    assert refused > 20
