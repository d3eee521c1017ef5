import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers, normal, uniform

# The second has greys, blacks and ties between channels, and the third leaves [0, 1].
IMAGES = [uniform(2, 4, 5, 3), integers(3, 2, 4, 5, 3, dtype=np.float32) / 2, 3 * normal(2, 4, 5, 3)]

CASES = [
    *(
        case(op, images)
        for op in ("RGBToHSV", "HSVToRGB")
        for images in [*IMAGES, uniform(3, dtype=np.float64)]
    ),
    *(case("AdjustHue", images, delta) for images in IMAGES for delta in (0.3, -0.8)),
    *(case("AdjustSaturation", images, scale) for images in IMAGES for scale in (0.4, 2.5)),
    case("AdjustHue", uniform(2, 2, 4), 0.1),
    case("AdjustContrastv2", IMAGES[0], 1.7),
    case("AdjustContrastv2", uniform(4, 5, 1), -0.5),
]
test_matches_tensorflow = against_tensorflow(CASES)
