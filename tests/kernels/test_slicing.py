import numpy as np

from tests.kernels.oracle import Var, against_tensorflow, case, normal

X = normal(4, 5, 6)


def encoded(index):
    """The begin, end and strides, and the masks, that TensorFlow emits for a Python index."""
    parts = index if isinstance(index, tuple) else (index,)
    spans = [slice(part, part + 1) if isinstance(part, int) else part for part in parts]
    vectors = [
        np.array([getattr(span, field, None) or default for span in spans], np.int32)
        for field, default in [("start", 0), ("stop", 0), ("step", 1)]
    ]
    tests = {
        "begin_mask": lambda part: isinstance(part, slice) and part.start is None,
        "end_mask": lambda part: isinstance(part, slice) and part.stop is None,
        "ellipsis_mask": lambda part: part is ...,
        "new_axis_mask": lambda part: part is None,
        "shrink_axis_mask": lambda part: isinstance(part, int),
    }
    return vectors, {name: sum(test(p) << at for at, p in enumerate(parts)) for name, test in tests.items()}


def sliced(op, x, index, *value):
    vectors, masks = encoded(index)
    return case(op, x, *vectors, *value, **masks)


INDICES = [
    np.s_[1:3, -2],
    np.s_[..., None, ::-2],
    np.s_[None, -1, ..., 2:100],
    np.s_[3:-100:-1, 1, 0],
    np.s_[3:1],
    np.s_[0, 1, 2],
]
CASES = [
    case("Slice", X, [1, 0, 2], [2, -1, 3]),
    case("Slice", X, [4, 5, 0], [0, -1, 1]),
    case("Slice", X, [3, 0, 0], [2, 1, 1]),
    case("Slice", X, [-1, 0, 0], [1, 1, 1]),
    case("Slice", X, [0, 0, 0], [-2, 1, 1]),
    case("Slice", ["a", "b", "c"], [1], [-1]),
    *[sliced("StridedSlice", X, index) for index in INDICES],
    sliced("StridedSlice", X, 4),
    sliced("StridedSlice", X, -5),
    sliced("StridedSlice", X, np.s_[0, 0, 0, 0]),
    sliced("StridedSlice", X, np.s_[..., 0, ...]),
    sliced("StridedSlice", normal(), None),
    sliced("StridedSlice", ["a", "b\0"], 1),
    case("StridedSlice", X, [0], [2], [0]),
    case("StridedSlice", X, [1], [0], [-1], shrink_axis_mask=1),
    *[sliced("StridedSliceGrad", X.shape, index, X[index]) for index in INDICES],
    *[sliced("TensorStridedSliceUpdate", X, index, -X[index]) for index in INDICES],
    sliced("TensorStridedSliceUpdate", X, np.s_[1:3], normal(6)),
    sliced("TensorStridedSliceUpdate", ["a", "b"], 1, "c"),
    sliced("ResourceStridedSliceAssign", Var(X), np.s_[1:3, -2], normal(2, 6)),
    sliced("ResourceStridedSliceAssign", Var(X), np.s_[::2], 1.0),
]
test_matches_tensorflow = against_tensorflow(CASES)
