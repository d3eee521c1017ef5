"""A process that serves TensorFlow Serving's gRPC and REST APIs, and sends requests straight to replicas."""
