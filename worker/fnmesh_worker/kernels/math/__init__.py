"""Elementwise arithmetic, reductions and transforms."""
