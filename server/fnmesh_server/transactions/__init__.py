"""The core: a state machine without I/O that orders, plans, runs and commits every call."""
