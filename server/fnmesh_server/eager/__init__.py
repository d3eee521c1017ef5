"""Serves TensorFlow's own distributed protocol, by turning what a client enqueues into calls of the core."""
