import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework import graph_pb2 as theirs

from fnmesh_protos.tf import graph_pb2 as ours

ROOT = Path(__file__).resolve().parents[2]


def assert_same_fields(our_type, their_type, seen):
    if their_type.full_name in seen:
        return
    seen.add(their_type.full_name)
    assert set(our_type.fields_by_name) == set(their_type.fields_by_name), their_type.full_name
    for wanted in their_type.fields:
        field = our_type.fields_by_name[wanted.name]
        assert (field.number, field.type, field.is_repeated) == (
            wanted.number,
            wanted.type,
            wanted.is_repeated,
        )
        if wanted.enum_type:
            numbers = [
                {value.name: value.number for value in each.enum_type.values} for each in (field, wanted)
            ]
            assert numbers[0] == numbers[1]
        if wanted.message_type:
            assert_same_fields(field.message_type, wanted.message_type, seen)


def test_every_message_has_tensorflows_names_and_numbers():
    seen = set()
    assert_same_fields(ours.GraphDef.DESCRIPTOR, theirs.GraphDef.DESCRIPTOR, seen)
    assert {"tensorflow.FunctionDef", "tensorflow.TensorProto"} <= seen


def test_a_traced_graph_loads_from_bytes_and_from_text():
    variable = tf.Variable([1.0, 2.0])
    traced = tf.function(lambda x: tf.map_fn(lambda row: row * variable, x))
    graph = traced.get_concrete_function(tf.TensorSpec([None, 2])).graph.as_graph_def()
    loaded = ours.GraphDef.FromString(graph.SerializeToString())
    assert text_format.Parse(str(graph), ours.GraphDef()) == loaded
    assert theirs.GraphDef.FromString(loaded.SerializeToString()) == graph


def test_the_generated_code_is_fresh(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/generate_protos.py", tmp_path], check=True)

    def generated(root):
        return {
            path.relative_to(root): path.read_bytes()
            for path in root.rglob("*_pb2.py*")
            if path.suffix != ".pyc"
        }

    assert generated(tmp_path) == generated(ROOT / "protos"), "run `make generate`"


@pytest.mark.filterwarnings("ignore")
def test_the_table_of_signatures_is_fresh():
    from scripts import generate_signatures

    assert generate_signatures.rows() == generate_signatures.TABLE.read_text().splitlines(keepends=True)
