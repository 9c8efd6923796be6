"""TensorFlow's first checkpoint format, in which one table holds the values too."""
