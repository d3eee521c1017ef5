"""Loads models, keeps their versions and replicas as they are wanted, and says where they can be called."""
