"""Turns `tf.data` pipelines into loops of ordinary ops, so that no dataset exists when a function runs.

`lowering.py` walks a graph, and stands a Python object in for each dataset. `indexed.py` and `streams.py`
hold those objects, which write the nodes that give their elements into a `Scope`. `traits.py` works out
what is known of each before it runs.
"""
