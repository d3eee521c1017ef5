"""Builds ONNX models out of symbolic tensors, and runs them in ONNX Runtime.

ONNX Runtime takes inputs of any size without compiling again, so it runs the work whose shapes vary.
"""
