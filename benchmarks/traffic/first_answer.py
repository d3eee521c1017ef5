"""Prints the seconds from the start of a load to the first answer, in a newly imported TensorFlow.

python -m benchmarks.traffic.first_answer MODEL_FOLDER REQUEST.npz
"""

import sys
import time

import numpy as np
import tensorflow as tf

request = {name: tf.constant(array) for name, array in np.load(sys.argv[2]).items()}
began = time.perf_counter()
model = tf.saved_model.load(sys.argv[1])
model.signatures["serving_default"](**request)["output"].numpy()
print(time.perf_counter() - began)
