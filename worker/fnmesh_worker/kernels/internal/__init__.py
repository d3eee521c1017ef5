"""The ops that only fnmesh's own passes create."""
