"""Ops on strings, and the parsers of formats that strings hold."""
