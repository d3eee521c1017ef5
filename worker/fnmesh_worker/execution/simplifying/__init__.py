"""Rewrites a stage's graph before it is split, so that it has fewer nodes and falls into fewer pieces."""
