"""How much the coordinator takes on, and how long it waits. `docs/limits.md` lists these for users."""

MAX_CALLS = 10_000  # queued or running
MAX_CALL_BYTES = 8 << 30  # the arguments of those calls
# A call whose arguments are this small is admitted even when larger ones have taken all those bytes.
SMALL_CALL_BYTES = 64 << 10
# The results on their way to clients may take this fraction of the machine's or the container's memory.
MAX_RESULT_MEMORY = 0.5
# What the arguments of one call may grow by, where a TensorProto repeats its last value.
MAX_REPEATED_BYTES = 64 << 20
MAX_CALL_ID_LENGTH = 256

# A call that keeps losing workers may be the reason why they die.
MAX_TRIES = 3
WORKER_WAIT_SECONDS = 60
WORKER_START_SECONDS = 45
SILENCE_SECONDS = 10
SHUTDOWN_SECONDS = 25
# The time between heartbeats on a stream that has work in progress.
HEARTBEAT_SECONDS = 1
# How long an upload may send nothing before its call is refused.
UPLOAD_STALL_SECONDS = 30
# How long a snapshot's client may take no block while other calls wait for its variables.
SNAPSHOT_STALL_SECONDS = 10

# How long a client may be away before the tensors that it left on the workers are freed.
LEASE_SECONDS = 5

OUTCOME_SECONDS = 600
# Past this, the oldest outcomes keep only the fact that their calls took effect.
MAX_OUTCOME_BYTES = 256 << 20

MAX_GRAPHS = 1024  # of registered functions, and as many again of single ops
MAX_PROGRAMS_PER_GRAPH = 64
MAX_PLANS_PER_PROGRAM = 16
MAX_SHARDS = 1024  # of one variable
# How long a worker may take to find the sizes of a plan's tensors.
MEASURE_SECONDS = 30
