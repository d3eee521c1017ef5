"""The passes that edit an ONNX graph once it is written, before ONNX Runtime reads it."""
