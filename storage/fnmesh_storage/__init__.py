"""What fnmesh reads from and writes to storage."""
