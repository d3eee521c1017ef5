import numpy as np

from fnmesh_worker.kernels.random import crops
from tests.kernels.oracle import against_tensorflow, case

OBJECTS = np.float32([[[0.1, 0.2, 0.5, 0.9], [0.6, 0.6, 0.8, 0.7]]])
STATELESS = "StatelessSampleDistortedBoundingBox"
# Only the whole image covers this, so the result does not depend on the numbers drawn.
WHOLE = np.float32([[[0, 0, 1, 1]]])

CASES = [
    *(case(STATELESS, [40 + seed, 90 - 8 * seed, 3], OBJECTS, 0.1 * seed, [seed, 7]) for seed in range(10)),
    case(STATELESS, [3, 3, 1], OBJECTS, 0.1, [1, 2], aspect_ratio_range=[0.2, 3], area_range=[0.3, 0.6]),
    *(
        case(STATELESS, [20, 30, 3], OBJECTS[:, :0], 0.5, [1, 2], use_image_if_no_bounding_boxes=use)
        for use in (True, False)
    ),
    case(STATELESS, [20, 30, 3], OBJECTS * 2, 0.5, [1, 2]),
    case("SampleDistortedBoundingBox", [20, 30, 3], WHOLE, min_object_covered=1.0),
    case("SampleDistortedBoundingBoxV2", [20, 30, 3], WHOLE, 1.0),
]
test_matches_tensorflow = against_tensorflow(CASES)


def test_stateful_crops_vary():
    limits = {"aspect_ratio_range": (0.5, 2), "area_range": (0.1, 0.5), "max_attempts": 100}
    drawn = [
        crops.crop_from_sequence(
            np.int32([500, 500, 3]), WHOLE, **limits, use_image_if_no_bounding_boxes=False
        )
        for _ in range(5)
    ]
    assert len({tuple(begin) for begin, _, _ in drawn}) > 1
