"""What Keras's developer guides do. Each guide is a generator that takes a place, builds its models there,
and yields all that it observes.
"""
