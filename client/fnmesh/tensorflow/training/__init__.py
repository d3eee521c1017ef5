"""Runs the steps of Keras models on a mesh, and feeds them."""
