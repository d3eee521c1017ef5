"""Pure functions from graph to graph. A call is planned by inline, prune, resources, place and cut."""
