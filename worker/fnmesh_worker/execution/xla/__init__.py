"""Traces pieces of a graph with JAX, and compiles them with XLA."""
