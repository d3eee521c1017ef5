"""What can never run is refused by `check`, `register` and `load`, with every reason in one answer."""

import json
import re

import pytest
import tensorflow as tf

from tests.models.support import command
from tests.server.support import refused
from tests.traced import library_of

SPEC = tf.TensorSpec([2])


def gamma_by_threefry(x):
    return tf.raw_ops.StatelessRandomGammaV3(
        shape=[2], key=tf.zeros([1], tf.uint64), counter=tf.zeros([2], tf.uint64), alg=2, alpha=x
    )


def vector_layout(x):
    return tf.nn.depth_to_space(tf.ones([1, 4, 1, 1, 4]) * x[0], 2, data_format="NCHW_VECT_C")


def print_to_a_file(x):
    tf.print(x, output_stream="file://log.txt")
    return x


def decode_by_linked_descriptors(x):
    return tf.io.decode_proto(tf.io.serialize_tensor(x), "tensorflow.TensorProto", ["dtype"], [tf.int32])[0]


@tf.function(jit_compile=True)
def compiled_strings(x):
    return tf.strings.length(tf.strings.as_string(x))


NEVER_RUN = {
    "ThreeFry": gamma_by_threefry,
    "NCHW_VECT_C": vector_layout,
    "server's files": print_to_a_file,
    "FileDescriptorSet": decode_by_linked_descriptors,
    "quantized tensor cannot": lambda x: tf.io.serialize_tensor(tf.bitcast(x, tf.qint8)),
    "Cast float32 to string": lambda x: tf.raw_ops.Cast(x=x, DstT=tf.string),
    "as variants": lambda x: tf.raw_ops.DeserializeSparse(
        serialized_sparse=tf.io.serialize_sparse(tf.sparse.from_dense(x), out_type=tf.variant), dtype=x.dtype
    )[1],
    "ReadFile": lambda x: tf.io.read_file("a"),
}


def everything(x):
    return [function(x) for function in NEVER_RUN.values()]


def saved(function, folder):
    module = tf.Module()
    module.serve = tf.function(function, input_signature=[SPEC])
    tf.saved_model.save(module, str(folder), signatures=module.serve)
    return folder


@pytest.mark.parametrize("reason", NEVER_RUN)
def test_register_refuses(mesh, reason):
    with refused("UNIMPLEMENTED", reason):
        mesh.register(library_of(tf.function(NEVER_RUN[reason]).get_concrete_function(SPEC)))
    assert not mesh.functions


def test_register_refuses_strings_in_what_must_be_compiled(mesh):
    with refused("INVALID_ARGUMENT", "XLA cannot run AsString"):
        mesh.register(library_of(compiled_strings.get_concrete_function(SPEC)))


def test_check_and_load_give_all_reasons_at_once(mesh, tmp_path):
    folder = saved(everything, tmp_path / "model")
    checked = command("check", folder, "--json")
    with refused("UNIMPLEMENTED") as caught:
        mesh.load(folder)
    assert checked.exit_code == 1
    assert not mesh.models
    for answer in (str(json.loads(checked.stdout)["missing"]), caught.value.message):
        assert [reason for reason in NEVER_RUN if not re.search(reason, answer)] == []


def test_a_node_that_no_result_needs_is_not_refused(mesh):
    def with_a_dead_node(x):
        gamma_by_threefry(x)
        return x + 1

    assert list(mesh.function(with_a_dead_node)(tf.zeros([2]))) == [1, 1]


def test_a_signature_that_cannot_run_is_left_out(mesh, tmp_path):
    double, read = (tf.function(f, input_signature=[SPEC]) for f in (lambda x: x * 2, NEVER_RUN["ReadFile"]))
    tf.saved_model.save(tf.Module(), str(tmp_path / "both"), {"serving_default": double, "read": read})
    with pytest.warns(UserWarning, match="'read' of 'm' was left out: no kernel for ReadFile"):
        model = mesh.load(tmp_path / "both", name="m")
    assert (list(model.signatures), list(model.refused_signatures)) == (["serving_default"], ["read"])
    with refused("UNIMPLEMENTED", "no kernel for ReadFile"):
        model.signatures["read"]

    tf.saved_model.save(tf.Module(), str(tmp_path / "worse"), {"serving_default": read, "other": double})
    with refused("UNIMPLEMENTED", "'serving_default' is in service, and its new version cannot run"):
        mesh.load(tmp_path / "worse", name="m", replace=True)
    assert model.signatures["serving_default"](x=[1, 2])["output_0"].tolist() == [2, 4]
