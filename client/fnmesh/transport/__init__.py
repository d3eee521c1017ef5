"""How the client reaches a coordinator: connections, retries, streams and the call socket."""
