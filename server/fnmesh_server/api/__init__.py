"""The gRPC services and the call socket: they turn requests into operations, and answers into messages."""
