import tensorflow as tf

from tests.kernels.oracle import against_tensorflow, case, quantized

image, matrix = quantized(2, 7, 6, 3), quantized(5, 4)
RANGE, OTHER = (-1.3, 7.9), (-0.4, 0.25)
WINDOWS = [
    {"strides": [1, 2, 2, 1], "padding": "SAME"},
    {"strides": [1, 1, 1, 1], "padding": "VALID"},
]

CASES = [
    case("QuantizedMatMul", matrix, quantized(4, 3), *RANGE, *OTHER),
    case("QuantizedMatMul", matrix, quantized(3, 5), 0.5, 1.0, *OTHER, transpose_a=True, transpose_b=True),
    case("QuantizedMatMul", matrix, quantized(4, 3), 1.0, 1.0, *OTHER),
    *(
        case("QuantizedConv2D", image, quantized(3, 2, 3, 4), *ends, *OTHER, **window)
        for window in WINDOWS
        for ends in (RANGE, (0.5, 1.0))
    ),
    case("QuantizedBiasAdd", matrix, quantized(4), *RANGE, *OTHER, out_type=tf.qint32),
    *(
        case(op, x, y, *RANGE, *OTHER)
        for op in ("QuantizedAdd", "QuantizedMul")
        for x, y in (
            (matrix, quantized(5, 4, seed=1)),
            (matrix, quantized(4)),
            (matrix, quantized()),
            (quantized(1), matrix),
        )
    ),
    *(case(op, image, *ends) for op in ("QuantizedRelu", "QuantizedRelu6") for ends in (RANGE, (1.0, 2.0))),
    *(
        case(op, image, *RANGE, ksize=[1, 3, 2, 1], **window)
        for op in ("QuantizedMaxPool", "QuantizedAvgPool")
        for window in WINDOWS
    ),
    case("QuantizedReshape", matrix, [-1, 2], *RANGE),
    *(
        case(
            "QuantizedConcat",
            1,
            [quantized(5, size, dtype=dtype) for size in (4, 2)],
            [-1.3, -0.4],
            [7.9, 0.25],
        )
        for dtype in (tf.quint8, tf.qint32)
    ),
]
test_matches_tensorflow = against_tensorflow(CASES)
