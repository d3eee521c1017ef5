"""Version 1 of the public service and of the internal link."""
