"""Each script runs on a table of ours and on one of TensorFlow's, and every step must agree."""

import codecs
import inspect
import uuid

import numpy as np
import pytest
import tensorflow as tf
from grpc import StatusCode

from fnmesh_graph import signatures
from fnmesh_graph.asset_ops import INITIALIZE_FROM_TEXT
from fnmesh_worker.kernels.registry import KERNELS, BoundKernel
from fnmesh_worker.values.opaque import MISSING, from_portable, to_portable
from tests.kernels import oracle
from tests.kernels.oracle import Var, assert_same, case
from tests.kernels.text.strings_support import code_of

ALSO_TESTED = {
    *("HashTableV2", "MutableHashTableV2", "MutableHashTableOfTensorsV2", "MutableDenseHashTableV2"),
    *("AnonymousHashTable", "AnonymousMutableHashTable"),
    *("AnonymousMutableHashTableOfTensors", "AnonymousMutableDenseHashTable"),
    *(f"LookupTable{verb}V2" for verb in ("Find", "Insert", "Remove", "Size", "Export", "Import")),
    *("InitializeTableV2", INITIALIZE_FROM_TEXT),
}

HANDLE = Var(np.int32(0))
NO_STRINGS = np.empty(0, object)
i64 = np.int64


def step(verb, *inputs, **attrs):
    op = "InitializeTableV2" if verb == "Initialize" else f"LookupTable{verb}V2"
    return case(op, HANDLE, *inputs, **attrs)


def export(keys="string", values="int64", in_order=False):
    def by_key(outputs):
        return [output[np.argsort(outputs[0])] for output in outputs]

    return step("Export", Tkeys=keys, Tvalues=values, view=None if in_order else by_key)


def bound(node):
    return BoundKernel(node.op, oracle._node_attrs(node))


def opened(node, state=MISSING):
    [table] = bound(node)(np, [*node.inputs, state])
    return table


def run_ours(node, table):
    outputs = bound(node)(np, [table, *node.inputs[1:]])
    return ([], outputs[0]) if KERNELS[node.op].writes else (outputs, table)


def run_theirs(node, *handle):
    op = getattr(tf.raw_ops, node.op)
    inputs = [tf.constant(x, tf.string if x.dtype == object else None) for x in node.inputs[len(handle) :]]
    named = {"shared_name": str(uuid.uuid4())} if "shared_name" in inspect.signature(op).parameters else {}
    return op(**dict(zip(inspect.signature(op).parameters, [*handle, *inputs])), **node.attrs, **named)


def compare(node, table, handle, their_node=None):
    """Returns our table's next state."""
    try:
        want = run_theirs(their_node or node, handle)
    except tf.errors.OpError as error:
        assert code_of(lambda: run_ours(node, table)).value[0] == error.error_code, error.message
        return table
    got, table = run_ours(node, table)
    want = [oracle._numpy(tensor) for tensor in tf.nest.flatten(want) if tensor is not None]
    view = node.view or list
    for ours, theirs in zip(view(got), view(want), strict=True):
        assert_same(ours, theirs)
    return table


WORD_TO_ID = {"key_dtype": "string", "value_dtype": "int64"}
LOOKUPS = [
    step("Find", [["a", "z"], ["b", "c"]], i64(-1)),
    step("Find", "a", i64(-1)),
    step("Find", NO_STRINGS, i64(-1)),
    step("Find", ["y", "z"], i64([4, 5])),
    step("Find", ["y", "z"], i64([4])),
    step("Find", [1], i64(-1)),
    step("Find", ["a"], -1.0),
    step("Size"),
    export(),
]
STATIC = [
    *LOOKUPS,
    step("Initialize", NO_STRINGS, i64([])),
    step("Initialize", "a", i64(1)),
    step("Initialize", ["a", "b"], i64([1])),
    step("Initialize", ["a"], [1.0]),
    step("Initialize", ["a", "b"], i64([1, 2])),
    step("Initialize", ["a", "b"], i64([1, 2])),
    step("Import", ["b", "a"], i64([2, 1])),
    step("Import", ["c"], i64([3])),
    step("Insert", ["c"], i64([3])),
    step("Remove", ["a"]),
    *LOOKUPS,
]
MUTABLE = [
    *LOOKUPS,
    step("Insert", ["a", "b", "a"], i64([1, 2, 3])),
    step("Insert", "c", i64(4)),
    step("Insert", NO_STRINGS, i64([])),
    step("Insert", ["d"], i64([1, 2])),
    step("Insert", ["d"], [1]),
    step("Initialize", ["d"], i64([1])),
    *LOOKUPS,
    step("Remove", ["b", "z"]),
    step("Remove", "c"),
    step("Remove", NO_STRINGS),
    step("Remove", [1]),
    *LOOKUPS,
    step("Import", [["b", "c"]], i64([[7, 8]])),
    step("Import", ["b"], i64([7, 8])),
    *LOOKUPS,
    step("Import", NO_STRINGS, i64([])),
    *LOOKUPS,
]
VECTORS = [
    export("int64", "string"),
    step("Insert", i64([[1], [-2]]), [[["a", "b"]], [["", "d\0"]]]),
    step("Insert", i64(3), ["e", "f"]),
    step("Insert", i64([4]), ["e"]),
    step("Find", i64([1, 9, -2]), ["?", "!"]),
    step("Find", i64([9, 8]), [["p", "q"], ["r", "s"]]),
    step("Find", i64(3), "?"),
    step("Find", i64([]), ["?", "!"]),
    step("Remove", i64([1])),
    export("int64", "string"),
]
DENSE = [
    export(in_order=True),
    step("Insert", ["a", "b", "c", "d"], i64([1, 2, 3, 4])),
    export(in_order=True),
    step("Insert", "e", i64(5)),
    step("Insert", NO_STRINGS, i64([])),
    step("Remove", ["b"]),
    *(
        step(verb, [key], *rest)
        for key in ("", "$")
        for verb, *rest in [("Find", i64(0)), ("Insert", i64([0])), ("Remove",)]
    ),
    step("Find", ["a", "b", "e"], i64(-1)),
    *LOOKUPS[1:-1],
    step("Import", ["a", "", "$", "b"], i64([1, 2, 3, 4])),
]
PAIRS = [
    step("Insert", i64([[1, 2], [3, -4], [0, 1]]), oracle.normal(3, 2)),
    step("Insert", i64([1, 2, 3]), oracle.normal(3, 2)),
    step("Find", i64([[3, -4], [2, 1]]), [0.5, 1.5]),
    export("int64", "float32", in_order=True),
]
NUMBERED = [step("Insert", i64([5, 13, -3, 21]), [True] * 4), export("int64", "bool", in_order=True)]
DENSE_OPS = ("MutableDenseHashTableV2", "AnonymousMutableDenseHashTable")
SCRIPTS = [
    *((case(op, **WORD_TO_ID), STATIC) for op in ("HashTableV2", "AnonymousHashTable")),
    (case("HashTableV2", **WORD_TO_ID), [step("Initialize", ["a", "a"], i64([1, 2]))]),
    (case("HashTableV2", **WORD_TO_ID), [step("Import", ["a", "a"], i64([1, 1])), *LOOKUPS]),
    (
        case("HashTableV2", key_dtype="int32", value_dtype="string"),
        [step("Import", [1, 2], ["", "b"]), step("Find", [2, 3, 1], "?"), export("int32", "string")],
    ),
    *((case(op, **WORD_TO_ID), MUTABLE) for op in ("MutableHashTableV2", "AnonymousMutableHashTable")),
    *(
        (case(op, key_dtype="int64", value_dtype="string", value_shape=[2]), VECTORS)
        for op in ("MutableHashTableOfTensorsV2", "AnonymousMutableHashTableOfTensors")
    ),
    *((case(op, "", "$", value_dtype="int64", initial_num_buckets=4), DENSE) for op in DENSE_OPS),
    (
        case(
            DENSE_OPS[0],
            i64([0, 0]),
            i64([0, -1]),
            value_dtype="float32",
            value_shape=[2],
            initial_num_buckets=8,
        ),
        PAIRS,
    ),
    (case(DENSE_OPS[0], i64(0), i64(-1), value_dtype="bool", initial_num_buckets=8), NUMBERED),
]


@pytest.mark.parametrize("journaled", [False, True])
@pytest.mark.parametrize(("maker", "steps"), SCRIPTS, ids=[maker.op for maker, _ in SCRIPTS])
def test_matches_tensorflow(maker, steps, journaled):
    table, handle = opened(maker), run_theirs(maker)
    for node in steps:
        try:
            table = compare(node, opened(maker, table), handle)
        except BaseException as failure:
            failure.add_note(f"in {node.op} of {node.inputs[1:]}")
            raise
        if journaled:
            table = from_portable(to_portable(table))


@pytest.mark.parametrize(
    "maker",
    [
        case(DENSE_OPS[0], "a", "a", value_dtype="int64"),
        case(DENSE_OPS[0], ["a"], "b", value_dtype="int64"),
        case(DENSE_OPS[0], [["a"]], [["b"]], value_dtype="int64"),
        case(DENSE_OPS[0], "a", "b", value_dtype="int64", initial_num_buckets=12),
        case(DENSE_OPS[0], "a", "b", value_dtype="int64", max_load_factor=1.0),
        case(DENSE_OPS[0], "a", "b", value_dtype="int64", value_shape=[2, 2]),
        case("MutableHashTableOfTensorsV2", **WORD_TO_ID),
    ],
)
def test_bad_tables_are_refused(maker):
    with pytest.raises(tf.errors.InvalidArgumentError):
        run_theirs(maker)
    assert code_of(lambda: opened(maker)) is StatusCode.INVALID_ARGUMENT


def test_dense_tables_exchange_buckets_with_tensorflow():
    maker = case(DENSE_OPS[0], "", "$", value_dtype="int64", initial_num_buckets=4)
    words = [f"word {number}" for number in range(40)]
    lookups = [step("Find", words, i64(-1)), step("Size")]
    handle = run_theirs(maker)
    run_theirs(step("Insert", words, np.arange(40)), handle)
    run_theirs(step("Remove", words[::3]), handle)
    _, table = run_ours(step("Import", *map(oracle._numpy, run_theirs(export(), handle))), opened(maker))
    copy = run_theirs(maker)
    run_theirs(step("Import", *run_ours(export(), table)[0]), copy)
    for node in lookups:
        compare(node, table, handle)
        compare(node, table, copy)


def test_a_static_table_refuses_other_data_of_the_same_size():
    _, table = run_ours(step("Import", ["a"], i64([1])), opened(case("HashTableV2", **WORD_TO_ID)))
    assert code_of(lambda: run_ours(step("Import", ["a"], i64([2])), table)) is StatusCode.FAILED_PRECONDITION


def test_a_resource_of_another_kind_is_refused():
    maker = case("HashTableV2", **WORD_TO_ID)
    others = [
        case("MutableHashTableV2", **WORD_TO_ID),
        case("HashTableV2", key_dtype="string", value_dtype="int32"),
    ]
    for state in (*map(opened, others), np.zeros(3)):
        assert code_of(lambda state=state: opened(maker, state)) is StatusCode.INVALID_ARGUMENT
    assert code_of(lambda: run_ours(step("Size"), MISSING)) is StatusCode.NOT_FOUND
    assert (
        code_of(lambda: opened(case("HashTableV2", key_dtype="float32", value_dtype="int32")))
        is StatusCode.UNIMPLEMENTED
    )


LINES = b"a\t1\t0.5\nb b\t-2\t1e3\nc\t3\t7\n"


@pytest.mark.parametrize(
    ("contents", "key_dtype", "value_dtype", "key_index", "value_index", "attrs"),
    [
        (LINES, "string", "int64", -2, -1, {}),
        (LINES[:-1].replace(b"\n", b"\r\n"), "int64", "string", -1, -2, {"offset": 5}),
        (LINES, "string", "int64", 0, 1, {"offset": 5}),
        (LINES, "string", "int32", 0, 1, {"offset": 5}),
        (LINES, "int64", "float32", 1, 2, {"vocab_size": 2}),
        (b"a,x\nb,\n", "string", "string", 0, 1, {"delimiter": ","}),
        (b"10\n20\n", "int64", "int64", -2, -1, {}),
        (LINES, "string", "int64", -2, -1, {"vocab_size": 4}),
        (LINES, "string", "int64", 0, 3, {}),
        (LINES, "string", "int64", 0, 2, {}),
        (LINES, "string", "int32", 0, -1, {}),
        (LINES, "string", "float32", 0, -2, {}),
        (LINES, "string", "int64", 0, 1, {"delimiter": "ab"}),
        (b"a\n\nb\n", "string", "int64", -2, -1, {}),
        (b"a\na\n", "string", "int64", -2, -1, {}),
        (b"", "string", "int64", -2, -1, {}),
        ([b"a", b"b"], "string", "int64", -2, -1, {}),
    ],
)
def test_text_is_read_as_tensorflow_reads_a_file(
    contents, key_dtype, value_dtype, key_index, value_index, attrs, tmp_path
):
    path = tmp_path / "vocabulary.txt"
    path.write_bytes(b"".join(contents) if isinstance(contents, list) else contents)
    filename = [str(path)] * 2 if isinstance(contents, list) else str(path)
    attrs = attrs | {"key_index": key_index, "value_index": value_index}
    ours = case(INITIALIZE_FROM_TEXT, HANDLE, contents, **attrs)
    theirs = case("InitializeTableFromTextFileV2", HANDLE, filename, **attrs)
    maker = case("HashTableV2", key_dtype=key_dtype, value_dtype=value_dtype)
    handle = run_theirs(maker)
    table = compare(ours, opened(maker), handle, theirs)
    table = compare(export(key_dtype, value_dtype), table, handle)
    if table.size:
        assert compare(ours, table, handle, theirs) is table


def test_a_byte_order_mark_is_no_part_of_the_first_key():
    node = case(INITIALIZE_FROM_TEXT, HANDLE, codecs.BOM_UTF8 + b"a\r\nb\r\n", key_index=-2, value_index=-1)
    _, table = run_ours(node, opened(case("HashTableV2", **WORD_TO_ID)))
    [found], _ = run_ours(step("Find", ["a", "b"], i64(-1)), table)
    assert found.tolist() == [0, 1]


def test_the_text_op_has_the_attributes_of_the_file_op():
    file_op = signatures.signature("InitializeTableFromTextFileV2")
    assert signatures.signature(INITIALIZE_FROM_TEXT).attr == file_op.attr
