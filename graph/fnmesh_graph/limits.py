"""How large a function may be. `docs/limits.md` lists these for users."""

# Nodes in one function, and in one call once its callees are inlined.
MAX_NODES = 500_000
# Calls, loops and branches written inside one another.
MAX_NESTING = 64
# Calls in progress of a recursive function.
MAX_RECURSION = 1000
MAX_NAME_LENGTH = 1024
