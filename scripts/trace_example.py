"""Writes examples/variable_add.pbtxt, by tracing a function with TensorFlow."""

from pathlib import Path

import tensorflow as tf

total = tf.Variable(0.0, name="total")


@tf.function
def variable_add(x):
    with tf.device("/job:worker/task:1"):
        total.assign_add(x)
    with tf.device("/job:worker/task:0"):
        return total * 3.0


definition = variable_add.get_concrete_function(tf.TensorSpec([], tf.float32)).function_def
# TensorFlow's own names for the function and the captured variable change from run to run.
text = str(definition).replace(definition.signature.name, "variable_add")
text = text.replace(definition.signature.input_arg[1].name, "total")
header = "# Adds x to a variable on the second worker, and triples the sum on the first.\n"
header += "# Traced by scripts/trace_example.py.\n"
(Path(__file__).resolve().parents[1] / "examples/variable_add.pbtxt").write_text(header + text)
