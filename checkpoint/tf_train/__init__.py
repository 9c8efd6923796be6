"""Names that only code written against `tf.train` needs. Each is thin over the rest."""
