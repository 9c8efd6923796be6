"""safetensors files: a u64 header size, a JSON header, then the tensors' bytes."""
