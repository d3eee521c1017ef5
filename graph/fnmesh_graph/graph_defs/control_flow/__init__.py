"""Turns TensorFlow 1's Switch, Merge and frame nodes into functional branches and loops."""
