"""The ops that fnmesh's passes add to a graph, and the families of TensorFlow's that they treat specially."""

from fnmesh_graph.signatures import declare

# A definition cannot use these.
INTERNAL: set[str] = set()


def internal(name: str, signature: str = "") -> str:
    declare(name, signature)
    INTERNAL.add(name)
    return name


def is_backward(name: str) -> bool:
    """Returns whether a node has a name that TensorFlow gives to those of a backward pass."""
    return "gradient_tape/" in name or "gradients/" in name


_CHANNEL = 'attr { name: "channel" type: "int" }'
_PEER = _CHANNEL + ' attr { name: "peer" type: "string" }'
_FUNCTION = 'attr { name: "function" type: "string" }'

# Whether a tensor counts as true, by the rules of TensorFlow's If and While.
TRUTH = internal(
    "_Truth",
    'input_arg { name: "x" type_attr: "T" } output_arg { name: "y" type: DT_BOOL } '
    'attr { name: "T" type: "type" }',
)
# The state of an anonymous resource before its first assignment.
MISSING = internal("_Missing", 'output_arg { name: "state" type: DT_RESOURCE }')

# Ops with bodies. Their inputs and outputs are those of their bodies.
# Runs its body while the first of its values is true, feeding the body's results back in.
WHILE = internal("_While")
# Runs the body that its first input selects, or else the last, on the other inputs.
CASE = internal("_Case")
# A call that is not inlined, and a call from within it back to the enclosing call of a function.
CALL = internal("_Call", _FUNCTION)
RECURSE = internal("_Recurse", _FUNCTION)

# The steps of a component function.
STAGE = internal("_Stage")
SEND = internal("_Send", _PEER)
RECEIVE = internal("_Receive", _PEER)
# One device's part of a loop, branch or call that spans devices. Their bodies are component functions.
SHARED_WHILE = internal("_SharedWhile", _CHANNEL + ' attr { name: "members" type: "list(string)" }')
SHARED_CASE = internal("_SharedCase")
SHARED_CALL = internal("_SharedCall")

# Answers a serialized `link_pb2.Measure` with a serialized `link_pb2.Measurement`.
MEASURE = internal(
    "_Measure", 'input_arg { name: "request" type: DT_UINT8 } output_arg { name: "answer" type: DT_UINT8 }'
)
# Gives a resource the state of another, whatever kind it is.
ADOPT = internal(
    "_Adopt",
    'input_arg { name: "resource" type: DT_RESOURCE } input_arg { name: "source" type: DT_RESOURCE } '
    "is_stateful: true",
)
# The same, but later commits to the source leave the new resource as it is.
PIN = internal(
    "_Pin",
    'input_arg { name: "resource" type: DT_RESOURCE } input_arg { name: "source" type: DT_RESOURCE } '
    "is_stateful: true",
)
# The state that a resource has once an asynchronous step holds its locks. It is a step of a component.
LATEST = internal("_Latest")
# Every node after it runs in a later stage than every node before it. `cut` removes it.
BARRIER = internal("_Barrier")

_TYPE = ' attr { name: "T" type: "type" }'
_COUNT = ' attr { name: "N" type: "int" }'
_INPUT = 'input_arg { name: "x" type_attr: "T" } '
_INPUTS = 'input_arg { name: "parts" type_attr: "T" number_attr: "N" } '
_OUTPUT = 'output_arg { name: "y" type_attr: "T" }'
_MERGE_OP = (
    ' attr { name: "merge_op" type: "string" allowed_values { list { s: ["Add", "Mul", "Min", "Max"] } } }'
)

# The steps of a collective: cut a tensor into flat chunks, combine two of them, and put them together again.
CHUNKS = internal(
    "_Chunks", _INPUT + 'output_arg { name: "y" type_attr: "T" number_attr: "N" }' + _TYPE + _COUNT
)
MERGE = internal(
    "_Merge", _INPUT + 'input_arg { name: "other" type_attr: "T" } ' + _OUTPUT + _TYPE + _MERGE_OP
)
JOIN = internal("_Join", _INPUT + _INPUTS + _OUTPUT + _TYPE + _COUNT)
# The first of several values, which must be equal.
AGREE = internal("_Agree", _INPUTS + _OUTPUT + _TYPE + _COUNT + ' attr { name: "what" type: "string" }')


def _collective(name: str, attrs: str = "") -> str:
    declare(name, _INPUT + _OUTPUT + _TYPE + attrs + " is_stateful: true")
    return name


# Collectives over the components of a parallel device, which need no keys. A definition can use these.
ALL_REDUCE = _collective(
    "ParallelAllReduce",
    _MERGE_OP + ' attr { name: "final_op" type: "string" allowed_values { list { s: ["Id", "Div"] } } }',
)
ALL_GATHER = _collective("ParallelAllGather")
BROADCAST = _collective("ParallelBroadcast", ' attr { name: "root" type: "int" has_minimum: true }')
KEYLESS_COLLECTIVES = frozenset({ALL_REDUCE, ALL_GATHER, BROADCAST})
REDUCTIONS = frozenset({ALL_REDUCE, "CollectiveReduce", "CollectiveReduceV2"})
GATHERS = frozenset({ALL_GATHER, "CollectiveGather", "CollectiveGatherV2"})
BROADCAST_SENDS = frozenset({"CollectiveBcastSend", "CollectiveBcastSendV2"})
BROADCAST_RECEIVES = frozenset({"CollectiveBcastRecv", "CollectiveBcastRecvV2"})
COLLECTIVES = REDUCTIONS | GATHERS | BROADCAST_SENDS | BROADCAST_RECEIVES | {BROADCAST}

# Attributes of a call: the devices on each of which it runs the function; the positions of the arguments
# that are given as several components; and, for a call that runs once, their devices joined by commas.
PARALLEL_DEVICES = "_parallel_devices"
PACKED_ARGS = "_packed_args"
PACKED_HOMES = "_packed_homes"
# Attributes of a training step's call: see `Parallelism` in the coordinator's `planning/parallelism.py`.
REPLICAS = "_replicas"
BATCH_AXES = "_batch_axes"
FIXED_BATCH = "_fixed_batch"
MAX_STALENESS = "_max_staleness"
# An attribute of a call that has the engines chosen as if the sizes of its arguments were open.
OPEN_SIZES = "_open_sizes"
# The name of a BroadcastTo of a mean over the batch, for which each replica takes the mean of its own rows.
REPLICA_MEAN = "ReplicaMean"

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
IFS = frozenset({"If", "StatelessIf"})
CASES = frozenset({"Case", "StatelessCase"})
WHILES = frozenset({"While", "StatelessWhile", "XlaWhile"})
VARIABLE_HANDLE = "VarHandleOp"
# They only name a resource, which has no state until another op gives it one.
PLAIN_HANDLES = frozenset({VARIABLE_HANDLE, "SimpleMLCreateModelResource"})
TABLE_HANDLES = frozenset({
    "HashTableV2", "MutableHashTableV2", "MutableHashTableOfTensorsV2", "MutableDenseHashTableV2",
    "AnonymousHashTable", "AnonymousMutableHashTable", "AnonymousMutableHashTableOfTensors",
    "AnonymousMutableDenseHashTable",
})  # fmt: skip
# The `shared_name` of a resource that lives as long as the call.
ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
# They become loops: see `rewrites/datasets/`.
DATASET_OPS = frozenset({
    "AnonymousIteratorV3", "BatchDataset", "BatchDatasetV2", "CacheDataset", "CacheDatasetV2",
    "ConcatenateDataset", "DatasetCardinality", "DatasetToSingleElement", "DummyMemoryCache",
    "DummySeedGenerator", "FilterDataset", "FinalizeDataset", "FlatMapDataset", "InterleaveDataset",
    "IteratorGetNext", "IteratorGetNextAsOptional", "IteratorGetNextSync", "MakeIterator", "MapDataset",
    "ModelDataset", "OptionsDataset", "PaddedBatchDataset", "PaddedBatchDatasetV2", "ParallelBatchDataset",
    "ParallelInterleaveDatasetV4", "ParallelMapDataset", "ParallelMapDatasetV2", "PrefetchDataset",
    "RangeDataset", "ReduceDataset", "RepeatDataset", "RewriteDataset", "ScanDataset", "ShardDataset",
    "ShuffleDatasetV3", "SkipDataset", "TakeDataset", "TakeWhileDataset", "TensorDataset",
    "TensorSliceDataset", "UnbatchDataset", "WindowDataset", "ZipDataset",
})  # fmt: skip
# It gathers concurrent calls of a function into batches. Here each runs by itself, as a plain call.
BATCHED_CALL = "BatchFunction"
# Its resource is made from an attribute and never changes, so no worker has to store it.
SENTENCEPIECE_HANDLE = "SentencepieceOp"
# The passes replace these, so they need no kernel.
LOWERED = (
    CALLS
    | IFS
    | CASES
    | WHILES
    | COLLECTIVES
    | DATASET_OPS
    | PLAIN_HANDLES
    | {BATCHED_CALL, "SymbolicGradient"}
)

ASSIGNMENTS = frozenset({"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"})
# They give a variable's whole value, from the variable or from one another.
WHOLE_READS = frozenset({"ReadVariableOp", "Identity", "StopGradient"})
# They look at a tensor's shape and not at its elements.
SHAPE_READERS = frozenset({"Shape", "ShapeN", "Size", "Rank"})
# They cost next to nothing, whatever the size of their inputs.
FREE = SHAPE_READERS | {
    "Const",
    "Identity",
    "IdentityN",
    "NoOp",
    "StopGradient",
    "ReadVariableOp",
    "AssignVariableOp",
    "Reshape",
    "ExpandDims",
    "Squeeze",
}
CUDNN_LAYERS = frozenset({"CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"})
FUSED_RECURRENT = CUDNN_LAYERS | {"LSTMBlockCell", "GRUBlockCell"}
FILTER_GRADIENTS = frozenset({
    "Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter",
})  # fmt: skip
# They sum products, so their cost grows faster than their inputs.
CONTRACTIONS = FUSED_RECURRENT | FILTER_GRADIENTS | frozenset({
    "MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "XlaDot", "XlaDotV2", "XlaEinsum",
})  # fmt: skip
# The elementwise ops of which an optimizer's update is made.
BASIC_ELEMENTWISE = frozenset({
    "Abs", "Add", "AddN", "AddV2", "Cast", "Ceil", "ClipByValue", "Div", "DivNoNan", "EnsureShape", "Equal",
    "Exp", "Expm1", "Floor", "Greater", "GreaterEqual", "Identity", "IsFinite", "IsInf", "IsNan", "Less",
    "LessEqual", "Log", "Log1p", "LogicalAnd", "LogicalNot", "LogicalOr", "Maximum", "Minimum", "Mul",
    "MulNoNan", "Neg", "NotEqual", "OnesLike", "Pow", "RealDiv", "Reciprocal", "Relu", "Round", "Rsqrt",
    "SelectV2", "Sigmoid", "Sign", "Snapshot", "Sqrt", "Square", "SquaredDifference", "StopGradient", "Sub",
    "Tanh", "ZerosLike",
})  # fmt: skip
# Each element of the result depends only on that element of the operands.
ELEMENTWISE = BASIC_ELEMENTWISE | {
    "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atan2", "Atanh", "BitwiseAnd", "BitwiseOr", "BitwiseXor",
    "CheckNumerics", "Complex", "ComplexAbs", "Conj", "Cos", "Cosh", "Elu", "EluGrad", "Erf", "Erfc",
    "FloorDiv", "FloorMod", "Imag", "Invert", "LeakyRelu", "LeakyReluGrad", "LeftShift", "PreventGradient",
    "Real", "ReciprocalGrad", "Relu6", "Relu6Grad", "ReluGrad", "RightShift", "Rint", "RsqrtGrad", "Selu",
    "SeluGrad", "SigmoidGrad", "Sin", "Sinh", "Softplus", "SoftplusGrad", "Softsign", "SoftsignGrad",
    "SqrtGrad", "Tan", "TanhGrad", "Xdivy", "Xlog1py", "Xlogy",
}  # fmt: skip
