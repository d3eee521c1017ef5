"""Recurrent layers and cells that TensorFlow fuses into one op."""
