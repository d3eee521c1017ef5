from tests.kernels.oracle import against_tensorflow, case, normal

CASES = [case("Sum", normal(2, 3), [0], keep_dims=True)]
test_matches_tensorflow = against_tensorflow(CASES)
