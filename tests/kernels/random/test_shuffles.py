import numpy as np
from scipy import stats

from fnmesh_worker.kernels.random import shuffles
from tests.kernels.oracle import against_tensorflow, case, integers, normal

KEY = (np.uint64([12345]), np.uint64([1, 5]), 1)

CASES = [
    case("RandomShuffle", normal(6, 2), view=lambda outputs: [np.sort(outputs[0], None), outputs[0].shape]),
    case("RandomShuffle", ["a", "b", "c"], view=np.sort),
    case("StatelessShuffle", normal(9, 2), *KEY),
    case("StatelessShuffle", list("abcdefg"), *KEY),
    case(
        "RandomIndexShuffle",
        np.arange(10),
        [1, -2, 3],
        np.int64(9),
        skip={"empty": "it counts the seed as one output"},
    ),
    case("RandomIndexShuffle", 0, [1, 2, 3], 0),
    case("RandomIndexShuffle", [0, 5, 70_000], [1, 2, 3], 70_000, rounds=24),
    case("RandomIndexShuffle", np.uint64(7), integers(2**31, 3, 3), np.uint64([20, 5000, 2**63 + 9])),
    case("RandomIndexShuffle", 5, [1, 2, 3], 4),
]
test_matches_tensorflow = against_tensorflow(CASES)


def test_every_order_is_equally_likely():
    orders = [shuffles.shuffle(np, np.arange(3)) for _ in range(600)]
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 6
    assert stats.chisquare(counts).pvalue > 1e-9
