"""Shows a plan: `overview` groups its nodes, `layout` arranges the groups, and `svg` draws them."""
