import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers, normal
from tests.kernels.xla.xla_inputs import long, numbers


def gather(x, indices, sizes, offsets, collapsed, indexed, vector_axis=None, **batch):
    axes = numbers(
        "Gather",
        offset_dims=offsets,
        collapsed_slice_dims=collapsed,
        start_index_map=indexed,
        index_vector_dim=indices.ndim - 1 if vector_axis is None else vector_axis,
        **batch,
    )
    return case("XlaGather", x, indices, sizes, dimension_numbers=axes, indices_are_sorted=False)


CASES = [
    case("XlaDynamicSlice", normal(4, 5, 3), [-2, 4, 1], [2, 3, 1]),
    case("XlaDynamicSlice", normal(4, 5), [1, 1], [0, 5]),
    case("XlaDynamicSlice", normal(4, 5), [0, 0], [5, 5]),
    case("XlaDynamicUpdateSlice", normal(2, 3, 5, 4), normal(2, 3, 1, 4), [1, 0, 2, 0]),
    case("XlaDynamicUpdateSlice", normal(4, 5), normal(2, 3), np.int64([-1, 2**40])),
    case("XlaDynamicUpdateSlice", normal(4), normal(5), [0]),
    case("XlaDynamicSlice", normal(0, 5), [0, 1], [0, 2]),
    case("XlaPad", normal(3, 4), 7.0, [1, -1], [-2, 2], [0, 0]),
    case("XlaPad", normal(3, 4), 7.0, [-2, 1], [1, -3], [2, 1]),
    gather(normal(6, 4), integers(9, 2, 3, 1, low=-2), [1, 4], [2], [0], [0]),
    gather(normal(5, 4, 6), integers(6, 3, 2, low=-1), [2, 3, 1], [0, 2], [2], [2, 0]),
    gather(normal(6, 4), integers(6, 0, 1), [1, 4], [1], [0], [0]),
    case("XlaPad", normal(0, 2), 7.0, [1, 0], [1, 0], [2, 0]),
    *long(
        case("XlaDynamicSlice", normal(4) > 0, np.int64([2**40]), np.int64([2])),
        case("XlaDynamicUpdateSlice", integers(9, 3, 2), integers(9, 3, 2, seed=1), [1, 1]),
        case("XlaDynamicUpdateSlice", normal(3, 2), normal(0, 2), [1, 1]),
        case("XlaDynamicUpdateSlice", normal(3, 2) > 0, normal(1, 1) < 0, [1, 1]),
        case("XlaDynamicUpdateSlice", normal(3, 2, dtype=np.float16), normal(2, 2, dtype=np.float16), [1, 0]),
        *(case("XlaPad", integers(9, 3), -1, [low], [high], [1]) for low, high in [(-6, 3), (3, -7)]),
        case("XlaPad", normal(3), 7.0, [-4], [3], [0]),
        gather(normal(6, 4), integers(6, 5), [1, 4], [1], [0], [0], vector_axis=1),
        gather(normal(6, 4), integers(6, 2, 5), [2, 2], [0, 1], [], [0, 1], vector_axis=0),
        gather(normal(6, 4), integers(6, 5, 1), [7, 4], [1, 2], [], [0]),
        gather(
            normal(3, 4), integers(4, 3, 2, 1), [1, 1], [], [1], [1],
            operand_batching_dims=[0], start_indices_batching_dims=[0],
        ),
    ),
]  # fmt: skip
test_matches_tensorflow = against_tensorflow(CASES)
