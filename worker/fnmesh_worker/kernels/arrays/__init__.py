"""Ops that move, pick and reshape elements without computing new ones."""
