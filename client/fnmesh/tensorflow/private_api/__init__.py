"""The private members of TensorFlow and of Keras that fnmesh needs, each behind a check of the version."""
