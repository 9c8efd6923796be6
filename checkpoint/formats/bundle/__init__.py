"""TensorFlow's V2 bundle, which is an index and its data files. Every save writes one."""
