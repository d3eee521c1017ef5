"""Products, factorizations and solvers of matrices."""
