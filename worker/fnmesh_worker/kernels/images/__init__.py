"""Decoding, resizing and transforming images."""
