"""Runs a worker's part of a plan: its devices' stages, and the transfers between them."""
