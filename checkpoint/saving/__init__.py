"""Saving: walk the graph once, then hand the tensors to the one commit path."""
