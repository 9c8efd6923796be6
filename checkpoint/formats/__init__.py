"""TensorFlow's files. This layer knows nothing of object graphs."""
