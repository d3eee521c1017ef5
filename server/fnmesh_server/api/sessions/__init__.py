"""The protocol of calls, and the connections that carry it: gRPC streams and the call socket."""
