"""Compares fnmesh with TensorFlow on models that other people designed. See docs/survey.md."""
