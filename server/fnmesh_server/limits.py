"""How much the coordinator takes on, and how long it waits. `docs/limits.md` lists the main ones."""

MAX_CALLS = 10_000  # queued or running
MAX_CALL_BYTES = 8 << 30  # the arguments of those calls
# A call whose arguments are this small is admitted even when larger ones have taken all those bytes.
SMALL_CALL_BYTES = 64 << 10
# The results on their way to clients may take this fraction of the machine's or the container's memory.
MAX_RESULT_MEMORY = 0.5
# What the arguments of one call may grow by, where a TensorProto repeats its last value.
MAX_REPEATED_BYTES = 64 << 20
# The results in one message. Listed values can take several times the bytes of raw ones.
MAX_UNARY_RESULT_BYTES = (256 << 20) - 1
MAX_CALL_ID_LENGTH = 256

# A call that keeps losing workers may be the reason why they die.
MAX_TRIES = 3
WORKER_WAIT_SECONDS = 60
WORKER_START_SECONDS = 45
SILENCE_SECONDS = 10
# How long a new coordinator holds calls back for the workers that its predecessor had.
REATTACH_SECONDS = 3
SHUTDOWN_SECONDS = 25
# The time between heartbeats on a stream that has work in progress.
HEARTBEAT_SECONDS = 1
# How long an upload may send nothing before its call is refused.
UPLOAD_STALL_SECONDS = 30
# Arguments that reach a worker more slowly than this are sent again, through the coordinator.
MIN_STAGING_BYTES_PER_SECOND = 1 << 20
# How long a snapshot's client may take no block while other calls wait for its variables.
SNAPSHOT_STALL_SECONDS = 10

# How long a client may be away before the tensors that it left on the workers are freed.
LEASE_SECONDS = 5

OUTCOME_SECONDS = 600
# Past this, the oldest outcomes keep only the fact that their calls took effect.
MAX_OUTCOME_BYTES = 256 << 20
# Of the results of submitted calls that wrote nothing, while they are on their way to their clients.
MAX_KEPT_ANSWER_BYTES = 256 << 20

MAX_GRAPHS = 1024  # of registered functions, and as many again of single ops
MAX_PROGRAMS_PER_GRAPH = 64
MAX_PLANS_PER_PROGRAM = 16
MAX_SHARDS = 1024  # of one variable
MAX_WARM_UP_REQUESTS = 1000
MAX_STATUSES = 64  # of the versions of one model that are not available
# How many choices of outputs, for one version, can go straight to its replicas.
MAX_OUTPUT_FILTERS = 16
# How long a front end may take to put new routes to use, before it is cut off.
ROUTES_SECONDS = 10
# How long a front end holds a request to a model that only reads, while it has no leader to pass it to.
FAILOVER_SECONDS = 15

MAX_REST_BYTES = 64 << 20  # of one request's body, once it is decompressed
MAX_REST_TOTAL_BYTES = 512 << 20  # of the bodies of one front end's requests
# How long a connection may take to send a request's headers, or stay idle between requests.
REST_IDLE_SECONDS = 75

# For TensorFlow's own clients.
MAX_CONTEXTS = 1024
SMALL_TENSOR_BYTES = 64 << 10  # up to this, the coordinator holds a client's tensor, and not a worker
SENT_TENSOR_BYTES = 1 << 20  # the same for one that the client has sent, which is mostly used once
MAX_READ_AHEAD_BYTES = 64 << 20  # of one stream's requests, beyond the latest
ORDER_PATIENCE_SECONDS = 1  # how long a use of a variable waits for an earlier one that does not come
CLIENT_PROBE_SECONDS = 2  # how long a client may be silent before its port is tried

# How long a worker may take to find the sizes of a plan's tensors.
MEASURE_SECONDS = 30
