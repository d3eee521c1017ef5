"""The part of ONNX's file format that workers write."""
