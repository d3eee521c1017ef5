import os

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
# oneDNN's kernels differ from TensorFlow's own in edge cases, and TensorFlow's own are the oracle.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
