"""Ops that read and write variables and lookup tables."""
