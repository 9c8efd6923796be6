"""The files of `torch.save` and of torch.distributed.checkpoint. Reading them needs no torch."""
