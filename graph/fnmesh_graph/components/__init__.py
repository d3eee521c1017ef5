"""Reads the component functions into which TensorFlow's own client has cut a function."""
