"""The coordinator process: it plans calls, orders them and commits them."""
