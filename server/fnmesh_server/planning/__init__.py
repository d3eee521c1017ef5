"""Turns a function into a plan for the workers, and chooses workers for new variables."""
