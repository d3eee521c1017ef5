"""The gRPC services and the local socket: they turn requests into operations, and answers into messages."""
