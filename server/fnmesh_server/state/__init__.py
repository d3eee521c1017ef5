"""What the coordinator knows: the catalog, the changes that can be made to it, and the workers."""
