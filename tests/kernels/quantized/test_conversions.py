import numpy as np
import tensorflow as tf

from tests.kernels.oracle import against_tensorflow, case, normal, quantized

x = normal(40, 3) * 2
TIES = np.arange(-130, 130, 0.5, np.float32)
LOWS, HIGHS = [-1.0, 0.2, -2.0], [0.7, 1.0, -0.5]
MODES = ["MIN_COMBINED", "MIN_FIRST", "SCALED"]
sums = quantized(40, 3, dtype=tf.qint32)

CASES = [
    *(
        case("QuantizeV2", x, *ends, T=dtype, mode=mode)
        for mode in MODES
        for dtype in (tf.quint8, tf.qint8, tf.quint16, tf.qint16)
        for ends in ((-1.3, 2.9), (0.5, 1.0), (0.0, 0.0))
    ),
    *(case("QuantizeV2", x, -9.0, 9.5, T=tf.qint32, mode=mode) for mode in MODES),
    *(case("QuantizeV2", TIES, -128.0, 127.0, T=tf.qint8, mode=mode) for mode in MODES),
    case(
        "QuantizeV2",
        TIES,
        -127.0,
        127.0,
        T=tf.qint8,
        mode="SCALED",
        round_mode="HALF_TO_EVEN",
        narrow_range=True,
    ),
    *(case("QuantizeV2", x, LOWS, HIGHS, T=tf.qint8, mode=mode, axis=1) for mode in MODES),
    case("QuantizeV2", x, 0.0, 0.0, T=tf.quint8, ensure_minimum_range=2.0),
    case("QuantizeV2", x, 1.0, 0.0, T=tf.quint8),
    *(
        case("Dequantize", quantized(40, 3, dtype=dtype), -1.3, 2.9, mode=mode)
        for mode, dtype in zip(MODES * 2, (tf.quint8, tf.quint8, tf.quint16, tf.qint16, tf.qint32, tf.qint8))
    ),
    case("Dequantize", quantized(4), 1.5, 1.5, mode="MIN_FIRST"),
    case("Dequantize", quantized(4), -1.0, 1.5, dtype=tf.bfloat16),
    case(
        "Dequantize", quantized(4, 3, dtype=tf.qint8), LOWS, HIGHS, mode="SCALED", axis=1, narrow_range=True
    ),
    *(
        case("Requantize", sums, -50.0, 70.0, *ends, out_type=tf.quint8)
        for ends in ((-20.0, 33.0), (0.0, 0.0), (1.0, 2.0))
    ),
    *(
        case("RequantizationRange", sums, *ends, skip={"invalid": "it reads one element of any tensor"})
        for ends in ((-50.0, 70.0), (3.0, 4.0))
    ),
    case("QuantizeDownAndShrinkRange", sums, -50.0, 70.0, out_type=tf.quint8),
]
test_matches_tensorflow = against_tensorflow(CASES)
