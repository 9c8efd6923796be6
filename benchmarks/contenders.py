"""Each library behind one interface: save to a new folder, restore into live arrays."""

import mmap
import os

import numpy as np

from benchmarks.workloads import holder, our_checkpoint
from checkpoint import CheckpointOptions


def flat(layers):
    return {f"{i}.{name}": a for i, layer in enumerate(layers) for name, a in layer.items()}


def fsync_tree(folder):
    for parent, _, names in os.walk(folder):
        for path in [*(os.path.join(parent, name) for name in names), parent]:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)


class Contender:
    def __init__(self, layers):
        self.live = {name: array.copy() for name, array in flat(layers).items()}

    def save_synced(self, folder):
        self.save(folder)
        fsync_tree(folder)

    def values(self):
        return [np.asarray(value) for value in self.live.values()]

    def clear(self):
        for array in self.values():
            array[...] = 0


class Ours(Contender):
    name = "ours"

    def __init__(self, layers, **how):
        self.root = our_checkpoint(layers, **how)
        self.live = flat([vars(obj) for obj in self.root.layers])

    def save(self, folder):
        self.root.write(f"{folder}/c", CheckpointOptions(durable=False))

    def save_synced(self, folder):
        self.root.write(f"{folder}/c")

    def restore(self, folder):
        self.root.read(f"{folder}/c")

    def restore_in_one_pass(self, folder):
        self.root.read(f"{folder}/c", CheckpointOptions(verify_first=False))


class OursInTorch(Ours):
    name = "ours (torch)"

    def __init__(self, layers):
        import torch

        super().__init__(layers, wrap=lambda array: torch.from_numpy(array.copy()))


class TensorFlow(Contender):
    name = "TensorFlow"

    def __init__(self, layers):
        import tensorflow as tf

        variables = [{n: tf.Variable(a) for n, a in layer.items()} for layer in layers]
        base = tf.__internal__.tracking.AutoTrackable
        self.root = tf.train.Checkpoint(layers=[holder(base, each) for each in variables])
        self.live = flat(variables)

    def save(self, folder):
        self.root.write(f"{folder}/c")

    def restore(self, folder):
        self.root.read(f"{folder}/c")

    def clear(self):
        for variable in self.live.values():
            variable.assign(np.zeros(variable.shape, np.float32))


class SafetensorsNumpy(Contender):
    name = "safetensors (numpy)"

    def save(self, folder):
        from safetensors.numpy import save_file

        save_file(self.live, f"{folder}/c")

    def restore(self, folder):
        from safetensors import safe_open

        with safe_open(f"{folder}/c", "numpy") as file:
            for name, array in self.live.items():
                array[...] = file.get_tensor(name)


class TorchSave(Contender):
    name = "torch.save"

    def __init__(self, layers):
        import torch

        self.torch = torch
        self.live = {name: torch.from_numpy(a.copy()) for name, a in flat(layers).items()}

    def save(self, folder):
        self.torch.save(self.live, f"{folder}/c")

    def load(self, path):
        return self.torch.load(path, mmap=True)

    def restore(self, folder):
        for name, tensor in self.load(f"{folder}/c").items():
            self.live[name].copy_(tensor)


class SafetensorsTorch(TorchSave):
    name = "safetensors (torch)"

    def save(self, folder):
        from safetensors.torch import save_file

        save_file(self.live, f"{folder}/c")

    def load(self, path):
        from safetensors.torch import load_file

        return load_file(path)


class Orbax(Contender):
    name = "Orbax"

    def __init__(self, layers):
        import orbax.checkpoint as ocp

        super().__init__(layers)
        self.checkpointer = ocp.StandardCheckpointer()

    def save(self, folder):
        self.checkpointer.save(f"{folder}/c", self.live)
        self.checkpointer.wait_until_finished()

    def restore(self, folder):
        for name, array in self.checkpointer.restore(f"{folder}/c", self.live).items():
            self.live[name][...] = array


class Plain(Contender):
    """One thread, one file, no names and no checksums."""

    name = "plain file I/O"

    @classmethod
    def over(cls, arrays):
        plain = cls([])
        plain.live = dict(enumerate(arrays))
        return plain

    def save(self, folder):
        with open(f"{folder}/c", "wb") as file:
            for array in self.live.values():
                file.write(array)

    def restore(self, folder):
        with open(f"{folder}/c", "rb") as file:
            for array in self.live.values():
                file.readinto(array)


class DiskAlone:
    """As many bytes straight to the disk, with no copy: the least that a synced save takes."""

    name = "the disk alone"

    def __init__(self, size):
        self.size, self.block = size, mmap.mmap(-1, 1 << 22, mmap.MAP_PRIVATE)  # Aligned.
        self.block.madvise(mmap.MADV_HUGEPAGE)
        self.block.write(os.urandom(len(self.block)))

    def save_synced(self, folder):
        descriptor = os.open(f"{folder}/c", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(descriptor, 0, self.size)
        for _ in range(self.size // len(self.block)):
            os.write(descriptor, self.block)
        os.close(descriptor)
        fsync_tree(folder)
