"""Stores changes in the state folder, and reads them back after a restart."""
