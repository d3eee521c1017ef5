"""Passes that bring particular families of ops into the form that the kernels take."""
