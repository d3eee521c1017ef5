"""Rewrites a graph for variables whose rows are split among devices.

It follows `resources`. The state of such a variable becomes an edge for each shard, and so does whatever is
computed from it row by row. A lookup or an update sends each shard only its own indices. A slice, a product
or a value with one number for each row is put together where a node needs it whole. Any other use would
assemble the variable, and is refused.
"""

from fnmesh_graph.passes.shards.splits import ShardLayout
from fnmesh_graph.passes.shards.uses import shard

__all__ = ["ShardLayout", "shard"]
