"""From file to file: converting, averaging and comparing checkpoints of any format."""
