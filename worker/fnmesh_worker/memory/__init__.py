"""Keeps a worker's process within its memory: the budget, and the hook that has NumPy ask it."""
