"""Work that takes many calls: loading a model, saving, restoring, draining, registering and explaining.

An RPC that changes something must be a job, since a client sends it again after a break. `Register`, whose
work is in `functions.py`, is one to follow:

- The request has the fields `namespace` and `call_id`, which the client's `transport.change` fills.
- The service passes the work to `self._job`, which runs it once for each call id.
- The work must end with `await transaction.commit(changes, response)`, or it counts as cancelled.
- `coordinator.reserve` takes locks. Read what is reserved with the operation `ReadReserved`, since any other
  would wait for the lock.
- A call that the job runs commits by itself, and is not undone if the job fails. To change values
  atomically, fill a private scope and commit `SetResource`, as `restoring.py` does.
"""
