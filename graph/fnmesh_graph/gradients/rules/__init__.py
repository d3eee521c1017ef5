"""The ops whose gradient is not simply that of their kernel, one module to a family."""

from fnmesh_graph.gradients.rules import (  # noqa: F401
    arithmetic,
    arrays,
    branches,
    calls,
    lists,
    loops,
    networks,
    recurrent,
    segments,
    special,
)
