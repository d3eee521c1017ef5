import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers, normal

# The hashes take different paths for different lengths.
TEXTS = [integers(256, size, dtype=np.uint8).tobytes() for size in (*range(20), 32, 33, 64, 65, 300)]
BUCKETS = (10, 2**63 - 1)

CASES = [
    *(
        case(op, TEXTS, num_buckets=n)
        for op in ("StringToHashBucket", "StringToHashBucketFast")
        for n in BUCKETS
    ),
    case("StringToHashBucketFast", [["a\0b", "\0"]], num_buckets=1000),
    *(
        case("StringToHashBucketStrong", TEXTS, num_buckets=n, key=key)
        for key in ([1, 2], [-5, 2**62], [1])
        for n in BUCKETS
    ),
    *(
        case("Fingerprint", data, "farmhash64")
        for data in (normal(3, 2, 2), [1, 2], [True], TEXTS, [["a"], ["b"]], [["a", "b"]], normal(2, 0))
    ),
    case("Fingerprint", [1], "md5"),
]
test_matches_tensorflow = against_tensorflow(CASES)
