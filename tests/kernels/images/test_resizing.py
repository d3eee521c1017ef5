import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers, normal

IMAGES, GRAD = normal(2, 7, 5, 2), normal(2, 3, 11, 2)
BYTES = integers(256, 1, 20, 3, 1, dtype=np.uint8)
SIZE = [3, 11]
MODES = [{"half_pixel_centers": True}, {"align_corners": True}, {}]
FILTERS = ["lanczos3", "lanczos1", "lanczos5", "gaussian", "box", "triangle", "keyscubic", "mitchellcubic"]
SCALE = [3 / 7, 11 / 5]
RESIZES = ["ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor"]

CASES = [
    *(case(op, IMAGES, SIZE, **mode) for op in RESIZES for mode in MODES),
    *(case(op, BYTES, [1, 5], align_corners=True) for op in [*RESIZES, "ResizeArea"]),
    *(case(op, IMAGES, [0, 2]) for op in RESIZES),
    case("ResizeBilinear", IMAGES, SIZE, align_corners=True, half_pixel_centers=True),
    case("ResizeBilinear", IMAGES.astype(np.float64), [7, 5]),
    *(case("ResizeBilinear", np.where(IMAGES > 1, np.inf, IMAGES), size) for size in ([7, 5], [7, 10])),
    *(case("ResizeBilinear", IMAGES, [28, 10], **mode) for mode in MODES),
    *(case("ResizeBilinear", IMAGES, size, **MODES[1]) for size in ([25, 9], [7, 17], [25, 10])),
    *(case("ResizeBilinear", IMAGES[:, :1, :1], SIZE, **mode) for mode in MODES),
    case("ResizeBilinear", IMAGES[:, :, :1], [13, 1], **MODES[1]),
    case("ResizeBilinear", IMAGES[:, :1, :1], [-1, 2]),
    case("ResizeBilinear", np.where(IMAGES > 1, np.inf, IMAGES), [13, 9], **MODES[1]),
    case("ResizeBilinear", np.full((1, 3, 2, 1), 255, np.uint8), [33, 17], tolerance=0, **MODES[1]),
    case("ResizeBilinear", np.full((1, 1, 2, 1), 255, np.uint8), [7, 32], tolerance=0, **MODES[0]),
    case("ResizeBilinear", np.full((1, 3, 2, 1), 255, np.uint8), [48, 16], tolerance=0, **MODES[0]),
    *(case(op, normal(1, 30, 14, 1), [21, 50], **mode) for op in RESIZES[::2] for mode in MODES),
    case("ResizeBilinear", np.full((1, 7, 5, 1), 255, np.uint8), SIZE, tolerance=0, **MODES[0]),
    *(case(f"{op}Grad", GRAD, IMAGES, **mode) for op in RESIZES[:2] for mode in MODES),
    *(case("ResizeNearestNeighborGrad", GRAD, [7, 5], **mode) for mode in MODES),
    *(case("ResizeArea", IMAGES, SIZE, **mode) for mode in MODES[1:]),
    *(case("ScaleAndTranslate", IMAGES, SIZE, SCALE, [0.0, 0.0], kernel_type=name) for name in FILTERS),
    case("ScaleAndTranslate", BYTES, [9, 6], [0.4, 1.5], [2.0, -0.7], antialias=False, tolerance=1e-3),
    case("ScaleAndTranslate", IMAGES, SIZE, [0.0, 1.0], [0.0, 0.0]),
    case("ScaleAndTranslate", IMAGES, SIZE, SCALE, [0.0, 0.0], kernel_type="sharp"),
    case("ScaleAndTranslateGrad", GRAD, IMAGES, SCALE, [0.5, -1.0]),
]
test_matches_tensorflow = against_tensorflow(CASES)
