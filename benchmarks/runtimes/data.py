"""What every runtime is given, TensorFlow or not."""

import numpy as np

# The workloads whose calls are also counted from several clients.
SMALL = ("null_call", "remote_variable")
CALLS_AND_TRANSFERS = (*SMALL, "transfer_64mb", "upload_64mb")


def normal(*shape, scale=1.0):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32) * np.float32(scale)


def integers(high, *shape):
    return np.random.default_rng(high).integers(0, high, shape)
