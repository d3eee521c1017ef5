"""Runs the graph of one stage on one device: XLA for most of it, and NumPy in between."""
