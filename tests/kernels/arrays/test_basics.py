import time

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_worker.kernels.arrays import basics
from fnmesh_worker.values.opaque import MISSING
from tests.execution.direct import checked
from tests.kernels.oracle import against_tensorflow, case, normal

x = normal(2, 3)
COPIES = ["Identity", "Snapshot", "StopGradient", "GuaranteeConst", "DeepCopy", "DebugGradientIdentity"]

CASES = [
    *(case(op, x) for op in COPIES),
    case("Identity", ["a"]),
    case("IdentityN", [x, ["a"], 3]),
    case("PreventGradient", x, message="why"),
    case("PlaceholderWithDefault", x, shape=[-1, 3]),
    *(case(op, value) for op in ["Shape", "Size", "Rank"] for value in (x, ["a"], normal(0, 2))),
    *(case(op, x, out_type=np.int64) for op in ["Shape", "Size"]),
    case("ShapeN", [x, normal(4)], out_type=np.int64),
    *(case("EnsureShape", x, shape=shape) for shape in ([2, -1], [3, 2], [-1])),
    *(case("ToBool", value) for value in (x, 0, 2.5, "", "a", False, [False])),
    *(case("Assert", condition, [x, "why"]) for condition in (True, False, [True])),
    case("Print", x, [[1, 2]], message="seen "),
    case("PrintV2", "seen"),
    case("NoOp"),
    case("ControlTrigger"),
    *(case("DeviceIndex", device_names=names) for names in (["GPU", "CPU", "TPU"], ["GPU"])),
]
ALSO_TESTED = {"Const", "FakeParam", "Timestamp"}
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.parametrize("value", [x, np.zeros((0, 2)), np.int8(-3), ["a", ""], np.ones(2000, np.complex64)])
def test_constants_match_tensorflow(value):
    checked(lambda: tf.constant(value))


def test_truth_is_that_of_to_bool():
    assert basics.truth(np, np.array([False])) and not basics.truth(np, np.array(0.0))


def test_a_fake_parameter_has_the_declared_dtype_and_shape():
    fake = basics.fake_param(np, dtype=np.dtype(np.int16), shape=(2, -1))
    assert (fake.dtype, fake.shape) == (np.int16, (2, 0))


def test_a_new_anonymous_resource_is_missing():
    assert basics.missing() is MISSING


def test_a_timestamp_is_in_seconds_since_the_epoch():
    assert time.time() <= basics.timestamp() <= float(tf.timestamp()) + 1e-3


def test_printing_goes_to_the_log(capsys):
    text = np.array(b"seen", object)
    basics.print_line(text, end="!")
    assert tuple(capsys.readouterr()) == ("", "seen!")
