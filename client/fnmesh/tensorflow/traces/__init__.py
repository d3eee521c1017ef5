"""Turns Python functions into FunctionDefs: their arguments, shapes, devices, seeds and names."""
