"""The worker process: it owns devices and variables, and runs component functions."""
