import numpy as np

from tests.kernels.oracle import against_tensorflow, case, normal

x, dy = normal(20, 3), normal(20, 3, seed=1)
LOWS, HIGHS = [-1.0, 0.2, -2.0], [0.7, 1.0, -0.5]
TIES = np.arange(-9, 9, 0.5, np.float32)

CASES = [
    case("FakeQuantWithMinMaxArgs", x, min=-1.1, max=0.8, num_bits=4),
    case("FakeQuantWithMinMaxArgs", TIES, min=-3.5, max=3.5, num_bits=3),
    case("FakeQuantWithMinMaxArgs", x, narrow_range=True),
    case("FakeQuantWithMinMaxArgs", x, min=1, max=1),
    case("FakeQuantWithMinMaxArgs", x, num_bits=17),
    case("FakeQuantWithMinMaxArgsGradient", dy, x, min=-1.1, max=0.8, num_bits=4),
    *(case("FakeQuantWithMinMaxVars", x, *ends, num_bits=5) for ends in [(-1.0, 0.7), (0.0, 0.0)]),
    *(case("FakeQuantWithMinMaxVarsGradient", dy, x, *ends) for ends in [(-1.0, 0.7), (0.0, 0.0)]),
    case("FakeQuantWithMinMaxVarsPerChannel", x, LOWS, HIGHS, narrow_range=True),
    case("FakeQuantWithMinMaxVarsPerChannelGradient", dy, x, LOWS, HIGHS, num_bits=3),
    case("QuantizeAndDequantizeV2", x, -1.0, 0.7, range_given=True, num_bits=4),
    case("QuantizeAndDequantizeV2", x, 0.0, 0.0, narrow_range=True, axis=1),
    case("QuantizeAndDequantizeV2", np.abs(x), 0.0, 0.0, signed_input=False),
    case("QuantizeAndDequantizeV2", np.zeros(2, np.float32), 0.0, 0.0),
    case("QuantizeAndDequantizeV2", x, 1.0, 0.0, range_given=True),
    case("QuantizeAndDequantizeV3", x, -1.0, 2.0, 5, skip={"scalar": "it takes -1 for a real axis"}),
    case("QuantizeAndDequantizeV3", x, LOWS, HIGHS, 8, axis=1),
    *(
        case("QuantizeAndDequantizeV4", TIES, -8.0, 7.0, range_given=True, num_bits=4, round_mode=mode)
        for mode in ["HALF_UP", "HALF_TO_EVEN"]
    ),
    case("QuantizeAndDequantizeV4Grad", dy, x, -1.0, 0.7),
    case("QuantizeAndDequantizeV4Grad", dy, x, LOWS, HIGHS, axis=1),
]
test_matches_tensorflow = against_tensorflow(CASES)
