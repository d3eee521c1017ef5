"""Runs kernels by themselves, for what a comparison with TensorFlow cannot show."""

import numpy as np
import pytest

from fnmesh_protos.errors import Error
from fnmesh_worker.kernels.registry import BoundKernel
from tests.kernels import oracle


def run(case):
    return BoundKernel(case.op, oracle._node_attrs(case))(np, oracle._flat(case.inputs))


def code_of(action):
    with pytest.raises(Error) as raised:
        action()
    return raised.value.code
