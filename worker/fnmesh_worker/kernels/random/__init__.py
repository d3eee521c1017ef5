"""Random numbers and samplers, which draw the numbers that TensorFlow draws."""
