import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers, normal, uniform

BOXES, SCORES = uniform(40, 4), uniform(40)
TIED = integers(4, 40, dtype=np.float32)
GRID = integers(4, 40, 4, dtype=np.float32)
DISTINCT = np.random.default_rng(0).permutation(9600).reshape(2, 600, 8).astype(np.float32) / 9600
OUTLINES = uniform(2, 24, 4, low=-0.4, high=1.4)

CASES = [
    case("NonMaxSuppression", BOXES, SCORES, 10, iou_threshold=0.2),
    case("NonMaxSuppressionV2", BOXES, SCORES - 0.5, 100, 0.1),
    case("NonMaxSuppressionV2", BOXES, SCORES, 10, 1.5),
    case("NonMaxSuppressionV3", BOXES, SCORES, 100, 0.3, 0.4),
    *(case("NonMaxSuppressionV3", GRID, TIED, 100, threshold, 0.0) for threshold in (0.0, 0.5, 1.0)),
    *(
        case("NonMaxSuppressionV3", uniform(500, 4), uniform(500, seed=1), limit, threshold, 0.1)
        for limit, threshold in ((500, 0.2), (70, 0.6), (1, 0.5), (0, 0.5))
    ),
    # They overlap by 0.4, which float16 rounds down, and by 0.6, which it rounds up.
    *(
        case("NonMaxSuppressionV3", boxes, np.float16([2, 1]), 2, dtype(share / 5), dtype(0))
        for share in (2, 3)
        for boxes in [np.float16([[0, 0, 1, 5], [0, 0, 1, share]])]
        for dtype in (np.float16, np.float32)
    ),
    case("NonMaxSuppressionV3", BOXES, SCORES, -1, 0.3, 0.4),
    *(
        case("NonMaxSuppressionV4", BOXES, SCORES, 30, 0.3, 0.4, pad_to_max_output_size=pad)
        for pad in (True, False)
    ),
    *(case("NonMaxSuppressionV5", BOXES, SCORES, 30, 0.3, 0.2, sigma) for sigma in (0.1, 0.0, -1.0)),
    case("NonMaxSuppressionV5", BOXES, SCORES, 40, 1.0, 0.5, 0.5, pad_to_max_output_size=True),
    case("NonMaxSuppressionWithOverlaps", uniform(40, 40), SCORES, 20, 0.8, 0.1),
    case("CombinedNonMaxSuppression", normal(2, 20, 1, 4), uniform(2, 20, 3), 4, 10, 0.3, 0.2),
    case(
        "CombinedNonMaxSuppression",
        normal(2, 20, 3, 4),
        uniform(2, 20, 3),
        4,
        50,
        0.3,
        0.8,
        pad_per_class=True,
        clip_boxes=False,
    ),
    # The best scores alone give enough detections, or give too few, or all pass the threshold.
    *(
        case(
            "CombinedNonMaxSuppression", uniform(2, 600, columns, 4), DISTINCT, per_class, 12, overlap, least
        )
        for columns, per_class, overlap, least in (
            (1, 12, 0.6, 0.0),
            (8, 12, 0.0, 0.1),
            (1, 1, 0.5, 0.0),
            (1, 12, 0.2, 0.998),
        )
    ),
    *(case("DrawBoundingBoxes", normal(2, 30, 20, depth), np.sort(OUTLINES)) for depth in (3, 1, 4)),
    case("DrawBoundingBoxesV2", normal(2, 9, 8, 3), OUTLINES, uniform(3, 4)),
]
test_matches_tensorflow = against_tensorflow(CASES)
