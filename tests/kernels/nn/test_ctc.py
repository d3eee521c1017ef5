import numpy as np

from tests.kernels.oracle import against_tensorflow, case, normal

LOGITS, LENGTHS = 2 * normal(7, 3, 4), [7, 4, 6]


def sparse(*rows):
    indices = [(row, column) for row, labels in enumerate(rows) for column in range(len(labels))]
    return np.int64(indices), np.int32([label for labels in rows for label in labels])


LABELS = sparse([0, 1, 1, 2], [2], [1, 0, 0])

CASES = [
    case("CTCLoss", LOGITS, *LABELS, LENGTHS),
    case(
        "CTCLoss",
        LOGITS.astype(np.float64),
        *LABELS,
        LENGTHS,
        preprocess_collapse_repeated=True,
        tolerance=1e-6,
    ),
    case("CTCLoss", LOGITS, *LABELS, LENGTHS, ctc_merge_repeated=False),
    case("CTCLoss", LOGITS, *LABELS, [4, 1, 6]),
    case("CTCLoss", LOGITS, *LABELS, [4, 0, 6]),
    *(
        case("CTCLoss", LOGITS, *LABELS, [3, 4, 6], ignore_longer_outputs_than_inputs=flag)
        for flag in (True, False)
    ),
    case("CTCLoss", LOGITS, *LABELS, [8, 4, 6]),
    case("CTCLoss", LOGITS, *sparse([0], [], [1]), LENGTHS),
    case("CTCLoss", LOGITS, *sparse([0], [3], [1, 3]), LENGTHS),
    case("CTCLoss", LOGITS, *sparse([0], [3, 1], [1]), LENGTHS),
    case("CTCGreedyDecoder", LOGITS, LENGTHS),
    case("CTCGreedyDecoder", LOGITS, [7, 0, 3], merge_repeated=True, blank_index=1),
    case("CTCGreedyDecoder", LOGITS, [8, 0, 3]),
    case("CTCBeamSearchDecoder", LOGITS, LENGTHS, beam_width=100, top_paths=3),
    case("CTCBeamSearchDecoder", LOGITS, LENGTHS, beam_width=3, top_paths=2, merge_repeated=False),
    case("CTCBeamSearchDecoder", normal(20, 4, 6), [20] * 4, beam_width=8, top_paths=1),
    case("CTCBeamSearchDecoder", LOGITS, LENGTHS, beam_width=1, top_paths=2),
]
test_matches_tensorflow = against_tensorflow(CASES)
