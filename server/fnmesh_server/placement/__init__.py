"""Chooses the workers on which new variables live."""
