"""The ops that need not compute anything from an empty input."""

# With some empty inputs TensorFlow crashes, leaves its result uninitialized, or accepts shapes that disagree.
WITHOUT_ORACLE = {
    "AvgPoolGrad", "CTCLoss", "Conv2DBackpropInput", "CropAndResize", "DepthwiseConv2dNativeBackpropInput",
    "ImageProjectiveTransformV2", "SparseSegmentMeanGrad", "SparseSegmentMeanGradV2",
    "SparseSegmentSqrtNGrad", "SparseSegmentSqrtNGradV2", "SparseSegmentSumGrad", "SparseSegmentSumGradV2",
}  # fmt: skip
# These have no input that can be empty, or TensorFlow refuses each empty variant that is tried.
NEVER_EMPTY = WITHOUT_ORACLE | {
    "AvgPool3DGrad", "BandedTriangularSolve", "BroadcastTo", "CTCBeamSearchDecoder", "CTCGreedyDecoder",
    "ConcatOffset", "ControlTrigger", "Conv3DBackpropInputV2", "DataFormatVecPermute", "DecodeAndCropJpeg",
    "DecodeBmp", "DecodeGif", "DecodeImage", "DecodeJpeg", "DecodePng", "DecodeProtoV2",
    "DecodeWav", "DecodeWebP",
    "DepthwiseConv2dNativeBackpropFilter", "DeserializeManySparse", "DeserializeSparse", "DeviceIndex",
    "DiagPart", "EncodeJpeg", "EncodeJpegVariableQuality", "EncodePng", "ExtractGlimpse",
    "ExtractGlimpseV2", "ExtractJpegShape", "FractionalAvgPool", "FractionalAvgPoolGrad",
    "FractionalMaxPool", "FractionalMaxPoolGrad", "ImageProjectiveTransformV3", "LinSpace",
    "MatrixDiagPartV2", "MatrixSetDiagV2", "MaxPool3DGradGrad", "MaxPoolGradGrad", "MaxPoolGradGradV2",
    "MaxPoolWithArgmax", "MirrorPad", "MirrorPadGrad", "NoOp", "NonMaxSuppressionWithOverlaps",
    "ParameterizedTruncatedNormal", "ParseSingleExample", "ParseTensor", "PrintV2", "RaggedCross",
    "RaggedTensorToTensor", "RandomIndexShuffle", "Range", "ResourceCountUpTo", "Reverse", "RngReadAndSkip",
    "RngSkip", "SampleDistortedBoundingBox", "SampleDistortedBoundingBoxV2", "ScatterNd", "Slice",
    "SobolSample", "StatefulRandomBinomial", "StatelessParameterizedTruncatedNormal",
    "StatelessRandomBinomial", "StatelessRandomGammaV2", "StatelessRandomGammaV3", "StatelessRandomGetAlg",
    "StatelessRandomGetKeyCounter", "StatelessRandomGetKeyCounterAlg", "StatelessRandomPoisson",
    "UnicodeEncode", "UnravelIndex", "BlockLSTMGrad", "BlockLSTMGradV2", "LSTMBlockCell", "QuantizedConv2D",
    "XlaSetBound",
}  # fmt: skip
