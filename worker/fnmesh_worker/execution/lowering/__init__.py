"""Lowers a graph of TensorFlow's ops to symbolic ONNX tensors, through each op's form."""
