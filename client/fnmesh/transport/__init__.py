"""How the client reaches a coordinator.

`base` has what `blocking` and `asynchronous` share. They make unary RPCs on `channels`, and hand each call to
a `session`, which turns it into frames. A blocking call that is alone has a `call_socket` to itself, and all
others go on `streams`: of gRPC, or a `socket_stream` once `endpoints` has found the call socket. `staging`
moves large tensors straight to and from the workers, and `retries` says when to give up after a break.
"""
