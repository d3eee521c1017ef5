"""TensorFlow Serving's protocol, as both the coordinator and its front ends speak it."""
