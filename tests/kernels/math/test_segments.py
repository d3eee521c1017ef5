import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos.dtypes import BFLOAT16
from fnmesh_worker.kernels import scipy_internals
from fnmesh_worker.kernels.registry import KERNELS
from tests.kernels.oracle import against_tensorflow, assert_same, case, integers, normal

REDUCTIONS = ["Sum", "Prod", "Max", "Min"]
SORTED = [f"Segment{name}" for name in [*REDUCTIONS, "Mean"]]
UNSORTED = [f"UnsortedSegment{name}" for name in REDUCTIONS]
SPARSE = ["SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"]
ROWS, INDICES, IDS = normal(5, 2), [4, 0, 4, 1], [0, 0, 0, 2]
INFINITE = np.array([[-np.inf, np.inf], [-np.inf, np.inf], [np.inf, -np.inf], [1, 2]])
MANY_ROWS, MANY_IDS = normal(600, 4, 5), integers(400, 600)

CASES = [
    *(case(op, ROWS, [1, 1, 1, 3, 3]) for op in SORTED),
    *(case(op, integers(9, 4, low=-20), [0, 0, 0, 2]) for op in SORTED),
    *(case("SegmentSum", normal(3), ids) for ids in [[1, 0, 1], [-1, 0, 0], [0, 0]]),
    *(
        case(op, INFINITE.astype(dtype), [0, 0, 2, 3])
        for op in SORTED[2:4]
        for dtype in (np.float32, BFLOAT16)
    ),
    *(case(op, MANY_ROWS, np.sort(MANY_IDS)) for op in SORTED),
    *(case(op, ROWS, [2, -1, 0, 2, 0], 4) for op in UNSORTED),
    *(case(op, normal(2, 2, 3, dtype=BFLOAT16), [[0, 2], [2, 2]], 3) for op in UNSORTED),
    case("UnsortedSegmentMin", integers(9, 3), 1, 2),
    *[case(op, normal(5, 2), [30, -1, 3, 30, 0], 40) for op in UNSORTED],
    *(case("UnsortedSegmentSum", MANY_ROWS, MANY_IDS - 20, count) for count in (500, 300)),
    case("UnsortedSegmentSum", normal(0, 2), integers(1, 0), 40),
    case("UnsortedSegmentSum", normal(2), [0, 2], 2),
    case("UnsortedSegmentSum", normal(2), [0, 0], -1),
    case("UnsortedSegmentSum", normal(2), [-1, -1], 0),
    case("UnsortedSegmentSum", normal(2), [0, 0, 0], 1),
    *(case(op, ROWS, INDICES, IDS, sparse_gradient=True) for op in SPARSE),
    *(case(f"{op}WithNumSegments", ROWS, INDICES, IDS, 4) for op in SPARSE),
    *(case(f"{op}Grad{version}", normal(3, 2), INDICES, IDS, 6) for op in SPARSE for version in ["", "V2"]),
    *(case(op, MANY_ROWS, MANY_IDS, np.sort(MANY_IDS)) for op in SPARSE),
    case("SparseSegmentSum", ROWS, [5], [0]),
    case("SparseSegmentSum", ROWS, [0, 1], [1, 0]),
    case("SparseSegmentSumWithNumSegments", ROWS, INDICES, IDS, 2),
    case("SparseSegmentMeanWithNumSegments", ROWS, np.int32([]), np.int32([]), 2),
    case("SparseSegmentMeanGrad", normal(3, 2), INDICES, IDS, 4),
    case("SparseSegmentMeanGradV2", normal(3, 2), np.int32([]), np.int32([]), 4),
]
ALSO_TESTED = {f"Segment{name}V2" for name in REDUCTIONS}
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.parametrize("op", [f"Segment{name}V2" for name in REDUCTIONS])
def test_ops_without_a_cpu_kernel_match_tensorflow_under_xla(op):
    ids = np.int32([0, 0, 2, 2, 2])

    @tf.function(jit_compile=True)
    def reduce(rows):
        return getattr(tf.raw_ops, op)(data=rows, segment_ids=ids, num_segments=4)

    assert_same(KERNELS[op].function(np, ROWS, ids, np.asarray(4)), reduce(ROWS))


@pytest.mark.parametrize("scipy_version", [scipy_internals.VERSION, "untested"])
@pytest.mark.parametrize("seed", range(20))
def test_rows_are_summed_in_order_with_any_version_of_scipy(seed, scipy_version, monkeypatch):
    monkeypatch.setattr(scipy_internals, "VERSION", scipy_version)
    rng = np.random.default_rng(seed)
    length, count = rng.choice([0, 1, 50]), rng.integers(1, 9)
    inner = rng.integers(0, 4, rng.integers(3))
    dtype = [np.float32, np.float64, np.complex64, np.int32][seed % 4]
    rows = rng.normal(0, 99, (2 * length, *inner)).astype(dtype)[::2]
    segments = rng.integers(count, size=length).astype(["i1", "i2", "i4", "i8", "u8"][seed % 5])
    expected = np.zeros((count, *inner), dtype)
    np.add.at(expected, segments, rows)
    np.testing.assert_array_equal(scipy_internals.sum_rows(rows, segments, count), expected, strict=True)
    sums = np.ones_like(expected)
    scipy_internals.add_rows(sums, rows, segments)
    np.testing.assert_allclose(sums, expected + 1, atol=1e-3)
