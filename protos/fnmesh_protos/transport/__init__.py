"""How messages and tensors travel between processes: over gRPC, sockets and shared memory."""
