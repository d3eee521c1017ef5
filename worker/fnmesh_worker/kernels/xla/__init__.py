"""The ops that stand for one of XLA's operations. Generation loops and exports from JAX hold them."""
