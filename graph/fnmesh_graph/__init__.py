"""The frozen graph, op signatures, the function library and every pass. Pure: no I/O and no JAX."""
