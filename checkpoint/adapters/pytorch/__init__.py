"""PyTorch's tensors, modules and optimizers."""
