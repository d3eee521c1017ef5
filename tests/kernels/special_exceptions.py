"""The ops for which TensorFlow is no oracle with some kinds of special value. docs/ops.md describes them."""

NOT_FINITE = {"nan", "inf"}
EXTREME = {*NOT_FINITE, "overflow"}
EVERY = {*EXTREME, "zeros", "ties", "cancellation"}


def _table(*groups):
    table = {}
    for kinds, ops in groups:
        for op in ops.split():
            table.setdefault(op, set()).update(kinds)
    return table


# Our engines must still agree with each other.
WITHOUT_ORACLE = _table(
    # TensorFlow crashes.
    (EXTREME, "CropAndResizeGradBoxes CropAndResizeGradImage"),
    # The change makes the inputs invalid: a range is upside down, a matrix is singular, or the given output
    # is no longer that of the given input.
    (EVERY, "FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel FractionalMaxPoolGrad MaxPool3DGrad"),
    (EVERY, "MaxPool3DGradGrad MaxPoolGradGrad MaxPoolGradGradV2"),
    (EVERY, "FakeQuantWithMinMaxVarsGradient QuantizeAndDequantizeV3"),
    ({"nan", "zeros"}, "SampleDistortedBoundingBoxV2 StatelessSampleDistortedBoundingBox"),
    ({"zeros"}, "CholeskyGrad MatrixSquareRoot"),
    # For a matrix that is not positive definite, TensorFlow leaves half of the result uninitialized.
    (EVERY, "Cholesky"),
    # TensorFlow refuses to divide a float by zero.
    ({"zeros", "ties"}, "ResourceScatterDiv SparseDenseCwiseDiv"),
    # TensorFlow's comparisons give a result that depends on where the NaN stands.
    ({"nan"}, "TopKV2 ApproxTopK CTCGreedyDecoder FractionalMaxPool MaxPool3D MaxPoolWithArgmax MaxPoolGrad"),
    ({"nan"}, "MaxPoolGradV2 SparseReduceMax SparseReduceMaxSparse CumulativeLogsumexp"),
    ({"nan"}, "MaxPool NthElement QuantizeAndDequantizeV2"),
    ({"nan"}, "XlaReduce XlaVariadicReduce XlaReduceWindow"),
    (NOT_FINITE, "NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4"),
    (NOT_FINITE, "NonMaxSuppressionV5 NonMaxSuppressionWithOverlaps"),
    (EXTREME, "AdjustHue AdjustSaturation HSVToRGB RGBToHSV"),
    # TensorFlow's heap gives equal scores in an order of its own.
    (EVERY, "CombinedNonMaxSuppression CTCBeamSearchDecoder"),
    # TensorFlow's vectorized and scalar code give different integers for a float that does not fit.
    (EXTREME, "Cast"),
    (EXTREME, "QuantizeV2"),
    # The floats are the ends of a range, which the change turns upside down or leaves without a step.
    (EVERY, "QuantizedAdd QuantizedBiasAdd QuantizedConv2D"),
    (NOT_FINITE, "QuantizedMul QuantizedRelu"),
    # Another algorithm or formula carries what is not finite to other elements, or refuses it.
    (EXTREME, "BandedTriangularSolve CholeskyGrad Eig Lu MatrixInverse MatrixSolve"),
    (NOT_FINITE, "XlaSelfAdjointEig"),
    (EXTREME, "XlaSvd"),
    (EXTREME, "MatrixSquareRoot Qr AudioSpectrogram CTCLoss LRN LRNGrad ImageProjectiveTransformV3"),
    (
        NOT_FINITE,
        "FractionalAvgPool ResizeBicubicGrad ResizeBilinearGrad",
    ),
    (NOT_FINITE, "ResourceApplyAdadelta ResourceApplyAdamWithAmsgrad ResourceApplyFtrl"),
    (NOT_FINITE, "ResourceSparseApplyAdadelta ResourceSparseApplyFtrl ResourceSparseApplyFtrlV2"),
    (NOT_FINITE, "ResourceSparseApplyRMSProp"),
    # A special function at a pole or a limit, where TensorFlow gives NaN or zero.
    ({"zeros", "ties"}, "BesselY1"),
    ({"inf"}, "Expint IgammaGradA"),
    ({*NOT_FINITE, "ties"}, "Betainc"),
    (EVERY, "RandomGammaGrad"),
)

# Nothing is compared, but each engine must come to an end.
WITHOUT_ANSWER = _table(
    # TensorFlow never returns.
    (EXTREME, "RandomPoissonV2 StatefulRandomBinomial StatelessRandomBinomial StatelessRandomPoisson"),
    # The numbers are random, and their bounds are no longer the case's.
    (EVERY, "ParameterizedTruncatedNormal"),
    # It divides by an accumulator that is a zero of either sign.
    ({"zeros"}, "ResourceSparseApplyAdagrad"),
    # The rows are no longer sorted.
    ({"nan"}, "UpperBound"),
    # A Fourier transform makes NaN or infinity of an infinity, as its order of sums has it.
    ({"inf"}, "AudioSpectrogram"),
    # The matrix is singular, so the result is not unique or is lost to rounding.
    ({"zeros", "overflow"}, "Eig Qr SelfAdjointEigV2 Svd XlaSelfAdjointEig XlaSvd"),
    ({"ties"}, "XlaSvd"),
    (EXTREME, "MatrixSolveLs"),
    ({"inf", "zeros"}, "TridiagonalSolve"),
    # A huge order or parameter overflows on the way.
    ({"overflow", "cancellation"}, "Polygamma"),
    ({"overflow"}, "Betainc"),
    # At the rim of a filter, rounding decides whether a pixel's weight is zero.
    (NOT_FINITE, "ScaleAndTranslate ScaleAndTranslateGrad"),
    # Whether a padding's zeros are multiplied, and so make NaN, depends on the algorithm.
    (NOT_FINITE, "Conv2DBackpropInput Conv3DBackpropFilterV2 Conv3DBackpropInputV2"),
    (NOT_FINITE, "DepthwiseConv2dNativeBackpropInput"),
)
