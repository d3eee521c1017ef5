"""Messages with TensorFlow's field names and numbers, so that its bytes and text load unchanged."""
