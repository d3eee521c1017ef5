import itertools

import numpy as np
import pytest

from fnmesh_worker.kernels.images import warping
from tests.kernels.oracle import against_tensorflow, case, integers, normal, uniform

IMAGES = normal(2, 6, 7, 2)
BOXES = np.float32([[0.1, 0.2, 0.8, 0.7], [0.9, 1.3, -0.2, 0.1], [0, 0, 1, 1]])
OWNERS = [1, 0, 1]
NOT_FINITE = np.float32([np.inf, -np.inf, np.nan, *range(9)])[integers(12, 2, 6, 7, 64)]
# Whether a box that ends at the edge reads it, or falls just outside, depends on the rounding.
TO_THE_EDGE = np.concatenate([uniform(40, 2), np.ones((40, 2), np.float32)], 1)
TRANSFORMS = np.float32([[1.9, -0.8, -7.3, 0.7, 2.2, -4.1, 0.01, 0.02], [0.5, 0, -1, 0, 1.5, 0.5, -0.25, 0]])
OFFSETS = np.float32([[0.3, -0.6], [0.9, 0.2]])

CASES = [
    *(
        case("CropAndResize", IMAGES, BOXES, OWNERS, size, method=method, extrapolation_value=9)
        for method, size in [("bilinear", [4, 3]), ("nearest", [3, 5]), ("bilinear", [1, 1])]
    ),
    case(
        "CropAndResize",
        integers(256, 1, 14, 24, 1, dtype=np.uint8),
        TO_THE_EDGE,
        [0] * 40,
        [8, 12],
        tolerance=1e-4,
    ),
    case("CropAndResize", normal(2, 6, 7, 600), BOXES, OWNERS, [9, 10], tolerance=1e-4),  # several blocks
    case("CropAndResize", np.full((2, 6, 7, 64), 255, np.uint8), BOXES, OWNERS, [7, 8], tolerance=0),
    case("CropAndResize", NOT_FINITE, BOXES, OWNERS, [11, 4]),
    case("CropAndResize", IMAGES, BOXES[:0], np.int32([]), [2, 2]),
    case("CropAndResize", IMAGES, BOXES, [0, 2, 0], [2, 2]),
    case("CropAndResize", IMAGES, BOXES * np.nan, OWNERS, [2, 2]),
    *(
        case(
            "CropAndResizeGradImage",
            normal(3, 4, 3, 2),
            BOXES,
            OWNERS,
            IMAGES.shape,
            T=np.float32,
            method=method,
        )
        for method in ("bilinear", "nearest")
    ),
    *(case("CropAndResizeGradBoxes", normal(3, rows, 3, 2), IMAGES, BOXES, OWNERS) for rows in (4, 1)),
    *(
        case(
            "ImageProjectiveTransformV3",
            IMAGES,
            TRANSFORMS,
            [9, 12],
            0.5,
            interpolation=method,
            fill_mode=mode,
        )
        for method in ("BILINEAR", "NEAREST")
        for mode in ("CONSTANT", "REFLECT", "WRAP", "NEAREST")
    ),
    case(
        "ImageProjectiveTransformV2",
        integers(256, 2, 6, 7, 1, dtype=np.uint8),
        TRANSFORMS[:1],
        [5, 6],
        interpolation="BILINEAR",
    ),
    *(
        case(
            op,
            IMAGES,
            [3, 4],
            OFFSETS * (1 if normalized else 5),
            centered=centered,
            normalized=normalized,
            uniform_noise=False,
            noise="zero",
        )
        for op in ("ExtractGlimpse", "ExtractGlimpseV2")
        for centered, normalized in itertools.product([True, False], repeat=2)
    ),
]
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.parametrize("noise", ["uniform", "gaussian"])
def test_glimpse_is_padded_with_noise_in_the_range_of_the_image(noise):
    corners = np.float32([[-2, 0], [-2, 0]])
    glimpses = warping.extract_glimpse_v2(
        IMAGES, np.int32([4, 7]), corners, centered=False, normalized=False, uniform_noise=False, noise=noise
    )
    np.testing.assert_array_equal(glimpses[:, 2:], IMAGES[:, :2])
    padding = glimpses[:, :2]
    assert IMAGES.min() <= padding.min() < padding.max() <= IMAGES.max()
