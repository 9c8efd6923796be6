"""Train a small numpy network on scikit-learn's digits, stop, and resume in a new process."""

import subprocess
import sys
import tempfile

import numpy as np
from sklearn.datasets import load_digits

from checkpoint import Checkpoint, latest_checkpoint, object_metadata
from trackable import Optimizer, Trackable, Variable

STEPS, STOP_AT = 300, 130


class Dense(Trackable):
    def __init__(self, rng, n, m):
        self.kernel = Variable(rng.normal(0, n**-0.5, (n, m)), np.float32, "kernel")
        self.bias = Variable(np.zeros(m), np.float32, "bias")

    def __call__(self, x):
        return x @ self.kernel + self.bias


class Network(Trackable):
    def __init__(self, rng):
        self.layers = [Dense(rng, 64, 32), Dense(rng, 32, 10)]

    def __call__(self, x):
        return self.layers[1](np.tanh(self.layers[0](x)))

    def gradients(self, x, labels):
        """Yield each variable with its gradient of the cross-entropy."""
        hidden = np.tanh(self.layers[0](x))
        odds = np.exp(self.layers[1](hidden))
        outer = odds / odds.sum(axis=1, keepdims=True) - np.eye(10, dtype=np.float32)[labels]
        inner = outer @ self.layers[1].kernel.T * (1 - hidden**2)
        for layer, inputs, error in zip(self.layers, (x, hidden), (inner, outer), strict=True):
            yield layer.kernel, inputs.T @ error / len(x)
            yield layer.bias, error.mean(axis=0)


class Adam(Optimizer):
    def __init__(self, rate=0.01):
        self.rate = rate
        self.iterations = Variable(0, np.int64, "iterations")

    def apply(self, gradients):
        t = int(self.iterations.assign_add(1))
        for variable, gradient in list(gradients):
            m, v = self.add_slot(variable, "m"), self.add_slot(variable, "v")
            m.assign(0.9 * m + 0.1 * gradient)
            v.assign(0.999 * v + 0.001 * gradient**2)
            variable -= self.rate * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)


def train(folder, until):
    """Continue from the newest checkpoint in `folder`, if there is one."""
    x, labels = load_digits(return_X_y=True)
    x = (x / 16).astype(np.float32)
    run = Checkpoint(model=Network(np.random.default_rng(0)), opt=Adam(), step=0)
    run.restore(latest_checkpoint(folder))
    first = run.step
    while run.step < until:
        batch = np.random.default_rng(run.step).integers(1500, size=64)
        run.opt.apply(run.model.gradients(x[batch], labels[batch]))
        run.step += 1
    run.save(f"{folder}/ckpt")
    accuracy = (run.model(x[1500:]).argmax(axis=1) == labels[1500:]).mean()
    print(f"steps {first} to {until}: held-out accuracy {accuracy:.1%}", flush=True)
    return run.model


def weights(model):
    return [v.numpy().tobytes() for layer in model.layers for v in (layer.kernel, layer.bias)]


def print_graph(graph):
    for number, node in enumerate(graph.nodes):
        parts = [f"{edge.local_name} -> {edge.node_id}" for edge in node.children]
        parts += [attribute.checkpoint_key for attribute in node.attributes]
        parts += [f"{len(node.slot_variables)} slots"] if node.slot_variables else []
        print(f"{number:4}  {', '.join(parts)}")


def main():
    with tempfile.TemporaryDirectory() as straight, tempfile.TemporaryDirectory() as stopped:
        print("Without stopping:")
        expected = weights(train(straight, STEPS))
        print("In two processes:", flush=True)
        subprocess.run([sys.executable, __file__, stopped, str(STOP_AT)], check=True)
        if weights(train(stopped, STEPS)) != expected:
            sys.exit("The resumed run has other weights.")
        print("The weights are bit-identical.\n\nThe object graph:")
        print_graph(object_metadata(stopped))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(sys.argv[1], int(sys.argv[2]))
    else:
        main()
