import random

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos.errors import Error
from fnmesh_protos.tf.example_pb2 import Example
from tests.kernels.oracle import against_tensorflow, case, check
from tests.kernels.text.strings_support import run

NONE = np.empty(0, object)
REQUIRED = np.int64([])


def feature(values):
    """None gives a feature of no kind, and an empty list one of integers."""
    if values is None:
        return {}
    kind = {int: "int64_list", float: "float_list", bytes: "bytes_list"}[type(values[0]) if values else int]
    return {kind: {"value": values}}


def features(values):
    return {"feature": {key: feature(value) for key, value in values.items()}}


def example(**values):
    return tf.train.Example(features=features(values)).SerializeToString()


def sequence(context, **lists):
    steps = {key: {"feature": [feature(step) for step in value]} for key, value in lists.items()}
    return tf.train.SequenceExample(
        context=features(context), feature_lists={"feature_list": steps}
    ).SerializeToString()


def field(number, *parts):
    """Writes a short length-delimited field, for records that protobuf's own writer does not make."""
    return bytes([number << 3 | 2, sum(map(len, parts))]) + b"".join(parts)


def entries(*bodies):
    return field(1, *(field(1, body) for body in bodies))


KEY, VALUE = field(1, b"ids"), field(2, field(3, field(1, b"\7")))
ODD_RECORDS = [
    example(ids=[4]) + example(ids=None),
    entries(KEY),
    entries(VALUE),
    entries(KEY, VALUE),
    entries(VALUE + KEY),
    entries(field(1, b"\xff") + field(2), KEY + VALUE),
    entries(field(1, b"unused") + field(2, b"\xff"), KEY + VALUE),
    entries(KEY + field(2, field(4))),
    entries(KEY + field(2, field(2))),
    entries(KEY + VALUE) + field(2, b"\xff"),
]
EXAMPLES = [
    example(age=[31.5], tags=[b"a", b"\xff\0"], ids=[1, 2, 3, -4]),
    example(),
    example(age=None, ids=[]),
    example(ids=[9], tags=[b"old"]) + example(ids=[5, 6]),
]
SEQUENCES = [
    sequence({"age": [3.0], "tags": [b"a", b"b"]}, ids=[[1, 2], [3, 4]], words=[[b"x"], None, [b"y", b"z"]]),
    sequence({"codes": [b"p", b"q"]}, ids=[], notes=[[b"m", b"n"], None]),
    sequence({"tags": [b"c"]}, ids=[[5, 6]], words=[[b"w"]], notes=[[b"o"]], names=[[b"v"]]),
]


def parse(records, dense=(), sparse=None, ragged=None, names=NONE):
    """`dense` lists keys, defaults and shapes; the others map keys to dtypes."""
    keys, defaults, shapes = map(list, zip(*dense)) if dense else ([], [], [])
    sparse, ragged = sparse or {}, ragged or {}
    return case(
        "ParseExampleV2",
        records,
        names,
        list(sparse),
        keys,
        list(ragged),
        defaults,
        num_sparse=len(sparse),
        sparse_types=list(sparse.values()),
        ragged_value_types=list(ragged.values()),
        ragged_split_types=[tf.int32, tf.int64][: len(ragged)],
        dense_shapes=shapes,
    )


def without_outer_splits(outputs):
    """For a single record, TensorFlow leaves these two outputs unwritten."""
    return [output for at, output in enumerate(outputs) if at not in (5, 12)]


def parse_sequences(records, key="ids", dtype="int64", shape=(2,), optional=False):
    keys = [["tags"], ["age"], ["codes"], ["words"], [key], ["notes"]]
    return case(
        "ParseSequenceExampleV2",
        records,
        NONE,
        *keys,
        [optional],
        [0.5],
        view=without_outer_splits if isinstance(records, bytes) else None,
        skip={"scalar": "TensorFlow leaves two outputs unwritten; single records have their own cases"},
        **SEQUENCE_TYPES | {"feature_list_dense_types": [dtype], "feature_list_dense_shapes": [shape]},
        Ncontext_sparse=1,
        Nfeature_list_sparse=1,
        Nfeature_list_dense=1,
        context_ragged_value_types=["string"],
        context_ragged_split_types=["int32"],
        feature_list_ragged_value_types=["string"],
        feature_list_ragged_split_types=["int64"],
    )


UNEVEN = {"tags": "string", "ids": "int64"}
DENSE = [
    ("age", 0.5, []),
    ("ids", np.int64(7), [-1, 2]),
    ("tags", "pad", [-1]),
    ("absent", [[1.0, 2.0]], [1, 2]),
]
EXAMPLE_TYPES = {"sparse_types": ["string"], "dense_shapes": [[], [2]]}
SEQUENCE_TYPES = {
    "context_sparse_types": ["string"],
    "context_dense_shapes": [[]],
    "feature_list_sparse_types": ["string"],
    "feature_list_dense_types": ["int64"],
    "feature_list_dense_shapes": [[2]],
}
JSON = '{"features":{"feature":{"b":{"int64List":{"value":[1,"3"]}},"a":{"float_list":{"value":[1]}}}}}'

CASES = [
    parse(EXAMPLES, DENSE[:1], {"tags": "string"}, {"ids": "int64"}),
    *(parse(records, DENSE) for records in (EXAMPLES, EXAMPLES[0], EXAMPLES[1], NONE)),
    *(parse(records, sparse=UNEVEN) for records in (EXAMPLES, EXAMPLES[0], EXAMPLES[1])),
    *(parse(records, ragged=UNEVEN) for records in (EXAMPLES, EXAMPLES[0], EXAMPLES[1])),
    parse(EXAMPLES[:1], [("ids", REQUIRED, [2, 2])], names=["first"]),
    *(parse(EXAMPLES, [("ids", REQUIRED, shape)], names=list("abcd")) for shape in ([4], [], [-1])),
    parse(EXAMPLES, [("ids", np.int64(0), [-1, 3])]),
    parse(EXAMPLES, [("age", [1.0, 2.0], [])]),
    parse(EXAMPLES, sparse={"ids": "float32"}),
    parse(EXAMPLES, sparse=UNEVEN, names=["one"]),
    parse([example(ids=[1, 2, 3])[:-2]], sparse=UNEVEN),
    parse([EXAMPLES], sparse=UNEVEN),
    *(parse([record], [("ids", np.int64(-1), shape)]) for record in ODD_RECORDS for shape in ([], [-1])),
    *(parse([record], sparse=UNEVEN) for record in ODD_RECORDS),
    *(parse(ODD_RECORDS[0], **{kind: UNEVEN}) for kind in ("sparse", "ragged")),
    case(
        "ParseExample", EXAMPLES, NONE, ["tags"], ["age", "absent"], [0.5, np.int64([7, 8])], **EXAMPLE_TYPES
    ),
    *(
        case(
            "ParseSingleExample",
            record,
            [0.5, np.int64([7, 8])],
            num_sparse=1,
            sparse_keys=["tags"],
            dense_keys=["age", "absent"],
            **EXAMPLE_TYPES,
        )
        for record in EXAMPLES
    ),
    *(parse_sequences(records) for records in (SEQUENCES, *SEQUENCES)),
    *(parse_sequences(SEQUENCES, "absent", "string", (), optional) for optional in (True, False)),
    parse_sequences(SEQUENCES[1:], "names", "string", (), optional=True),
    parse_sequences([sequence({"age": None}, ids=[])]),
    parse_sequences(SEQUENCES, shape=(3,)),
    parse_sequences(SEQUENCES, dtype="float32"),
    case(
        "ParseSequenceExample",
        SEQUENCES,
        NONE,
        [0.5],
        feature_list_dense_missing_assumed_empty=[],
        context_sparse_keys=["tags"],
        context_dense_keys=["age"],
        feature_list_sparse_keys=["words"],
        feature_list_dense_keys=["ids"],
        Ncontext_sparse=1,
        Ncontext_dense=1,
        Nfeature_list_sparse=1,
        Nfeature_list_dense=1,
        **SEQUENCE_TYPES,
    ),
    *(
        case(
            "ParseSingleSequenceExample",
            record,
            ["ids"],
            ["tags"],
            ["age"],
            ["words"],
            ["ids"],
            [0.5],
            "name",
            **SEQUENCE_TYPES,
        )
        for record in (*SEQUENCES, b"")
    ),
    case(
        "DecodeJSONExample",
        [JSON, "{}", '{"features": {"feature": {"s": {"bytesList": {"value": ["YQ=="]}}}}}'],
    ),
    *(case("DecodeJSONExample", item) for item in ('{"features": {}}', "", "[]", '{"x": 1}', "{")),
]
test_matches_tensorflow = against_tensorflow(CASES)


def random_values(rng, kind, count):
    """Now and then the list has no kind, or another kind or length than asked for."""
    if rng.random() < 0.03:
        return rng.choice([None, [], [1.5], [b"", b"a", b"b"]])
    draw = {
        int: lambda: rng.randrange(-(1 << 63), 1 << 63) >> rng.randrange(64),
        float: lambda: rng.gauss(),
        bytes: lambda: rng.randbytes(rng.choice([0, 3, 200])),
    }[kind]
    return [draw() for _ in range(count or rng.choice([1, 2, 70]))]


def random_features(rng, **kinds):
    return {key: random_values(rng, *kind) for key, kind in kinds.items() if rng.random() < 0.8}


def random_example(rng):
    record = example(**random_features(rng, age=(float, 1), ids=(int, 0), tags=(bytes, 0), w=(float, 0)))
    # Our own Example writes numbers unpacked, and records that follow each other are merged.
    record = rng.choice([record, Example.FromString(record).SerializeToString()])
    return record + random_example(rng) if rng.random() < 0.2 else record


def random_sequence(rng):
    context = random_features(rng, age=(float, 1), tags=(bytes, 0), codes=(bytes, 0))
    kinds = {"ids": (int, 2), "words": (bytes, 0), "notes": (bytes, 0)}
    used = [key for key in kinds if rng.random() < 0.8]
    return sequence(
        context, **{key: [random_values(rng, *kinds[key]) for _ in range(rng.randrange(4))] for key in used}
    )


def test_random_examples_match_tensorflow():
    rng, dense = random.Random(0), [("age", 0.5, []), ("tags", "pad", [-1])]
    batches = [[random_example(rng) for _ in range(rng.randint(1, 5))] for _ in range(100)]
    assert sum(check(parse(batch, dense, {"ids": tf.int64}, {"w": tf.float32}))[0] for batch in batches) > 50


def test_random_sequences_match_tensorflow():
    rng = random.Random(0)
    batches = [[random_sequence(rng) for _ in range(rng.randint(1, 4))] for _ in range(100)]
    assert sum(check(parse_sequences(batch, optional=True))[0] for batch in batches) > 40


def short_feature(rng, kind):
    """Writes a Feature that mostly has one string or one packed run, and otherwise takes a rarer form."""
    number, item = {
        bytes: (1, lambda: rng.randbytes(rng.choice([0, 1, 8]))),
        float: (2, lambda: np.float32(rng.gauss()).tobytes()),
        int: (3, lambda: bytes(rng.randrange(128, 256) for _ in range(rng.randrange(10))) + b"\1"),
    }[kind]
    several = [item() for _ in range(rng.randrange(2, 5))]
    tag = {float: b"\x0d", int: b"\x08"}.get(kind)
    unpacked = [tag + value if tag else field(1, value) for value in several]
    forms = [[field(1, item())], [field(1, *several)], unpacked, [field(1)], []]
    return field(number, *rng.choices(forms, [12, 2, 2, 1, 1])[0]) if rng.random() < 0.95 else b""


def wide_example(rng, kinds):
    """Writes some keys twice, and leaves others out."""
    keys = rng.choices(list(kinds), k=len(kinds) + 4)
    return b"".join(
        entries(field(1, key.encode()) + field(2, short_feature(rng, kinds[key]))) for key in keys
    )


WIDE_KINDS = {f"{kind.__name__}{number}": kind for kind in (bytes, float, int) for number in range(8)}
WIDE_DTYPES = {
    key: {bytes: "string", float: "float32", int: "int64"}[kind] for key, kind in WIDE_KINDS.items()
}


@pytest.fixture(scope="module")
def wide_batch():
    """Has enough features of each dtype that they are parsed as one message."""
    rng = random.Random(0)
    return [wide_example(rng, WIDE_KINDS) for _ in range(150)]


def test_a_large_batch_matches_tensorflow(wide_batch):
    fillers = {bytes: "pad", float: 0.5, int: np.int64(7)}
    dense = [(key, fillers[kind], [-1]) for key, kind in WIDE_KINDS.items()]
    assert check(parse(wide_batch, sparse=WIDE_DTYPES))[0]
    assert check(parse(wide_batch, dense))[0]


@pytest.mark.parametrize(
    ("key", "body"),
    [
        ("int3", field(3, field(1, b"\1\x80"))),
        ("int3", field(3, field(1, b"\x80" * 10 + b"\1"))),
        ("int3", field(2, field(1, b"abcd"))),
        ("bytes3", field(1, field(1, b"abc"))[:-1]),
        ("bytes3", field(1, field(1, b"abc")[:-1])),
        ("float3", field(2, b"\x0dab")),
    ],
)
def test_a_bad_feature_in_a_large_batch_is_refused_and_named(wide_batch, key, body):
    records = [*wide_batch[:70], entries(field(1, key.encode()) + field(2, body)), *wide_batch[70:]]
    assert not check(parse(records, sparse=WIDE_DTYPES))[0]
    with pytest.raises(Error, match=f"feature '{key}' of record 70 "):
        run(parse(records, sparse=WIDE_DTYPES))


ONE, TWO = field(1, b"\1"), field(1, b"\2")
FEATURES_IN_PIECES = {
    "two lists": ("int3", field(3, ONE) + field(3, TWO)),
    "two lists of strings": ("bytes3", field(1, ONE) + field(1, TWO)),
    "an empty list first": ("int3", field(3) + field(3, TWO)),
    "another kind last": ("int3", field(3, ONE) + field(1, TWO)),
    "two packed runs": ("int3", field(3, ONE, TWO)),
    "two runs of floats": ("float3", field(2, field(1, b"abcd"), field(1, b"efgh"))),
    "packed and then unpacked": ("int3", field(3, ONE, b"\x08\2")),
}


@pytest.mark.parametrize(("key", "body"), FEATURES_IN_PIECES.values(), ids=FEATURES_IN_PIECES)
def test_a_feature_of_which_tensorflow_reads_only_a_piece_is_refused(wide_batch, key, body):
    name, dtype = field(1, key.encode()), WIDE_DTYPES[key]
    record, steps = entries(name + field(2, body)), field(2, field(1, name + field(2, field(1, body))))
    for batch, place in ((record, "record 0"), ([*wide_batch, record], "record 150")):
        with pytest.raises(Error, match=f"feature '{key}' of {place} is not one .* in one piece"):
            run(parse(batch, sparse=WIDE_DTYPES))
    with pytest.raises(Error, match=f"step 0 of feature '{key}' of record 0 is not one "):
        run(parse_sequences([steps], key, dtype, ()))


def test_a_list_of_another_kind_is_refused_although_the_right_kind_follows():
    assert not check(parse([entries(KEY + field(2, field(1, ONE), field(3, TWO)))], sparse=UNEVEN))[0]


def test_lists_match_tensorflow_at_the_sizes_where_their_lengths_take_another_byte():
    counts = [*range(120, 132), *range(16374, 16388)]
    records = [example(ids=[1] * count, tags=[b"a" * count]) for count in counts]
    unpacked = [Example.FromString(example(ids=[1] * count)).SerializeToString() for count in range(60, 68)]
    assert check(parse(records + unpacked, ragged=UNEVEN))[0]


def test_long_sequences_match_tensorflow():
    rng = random.Random(0)

    def record():
        ids = [random_values(rng, int, 2) for _ in range(40)]
        words = [[rng.randbytes(3)] * rng.choice([1, 1, 1, 2]) for _ in range(40)]
        return sequence({}, ids=[step for step in ids if step and len(step) == 2], words=words)

    assert check(parse_sequences([record() for _ in range(20)]))[0]


def test_a_damaged_record_never_changes_the_values_of_its_neighbours():
    rng, intact = random.Random(0), example(ids=[1, 300], tags=[b"a"])
    for _ in range(300):
        damaged = bytearray(intact)
        damaged[rng.randrange(len(damaged))] = rng.randrange(32)
        try:
            ids, splits = run(parse([intact, bytes(damaged), intact], ragged={"ids": "int64"}))
        except Error as error:
            assert "record 1" in str(error)
        else:
            assert ids[: splits[1]].tolist() == ids[splits[2] :].tolist() == [1, 300]


def test_an_error_names_the_step_and_the_record():
    with pytest.raises(Error, match="step 1 of feature 'ids' of record 2 has 1 values"):
        run(parse_sequences([*SEQUENCES[:2], sequence({}, ids=[[1, 2], [3]])]))
