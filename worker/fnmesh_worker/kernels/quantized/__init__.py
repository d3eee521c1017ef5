"""Ops on quantized tensors, which are integers together with the range of floats that they stand for."""
