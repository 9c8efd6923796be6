"""The vocabulary of tensors: dtypes, regions, and values that are lazy or sliced."""
