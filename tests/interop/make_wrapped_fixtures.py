"""Writes tests/fixtures/wrapped with the real libraries. Run it with `python -m`.

The files there were made with torch 2.13, stable-baselines3 2.9.2, nemo-toolkit 3.0.0, onnx 1.24,
gguf 0.19, joblib 1.6 and TensorFlow 2.21. Only torch and TensorFlow are among the peers.
expected.json has, for each file, the digest of every array that its own library loads from it.
"""

import gzip
import json
import shutil
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.helpers import FIXTURES, digest

FOLDER = FIXTURES / "wrapped"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 2), nn.Linear(3, 2)
        self.second.weight = self.first.weight
        self.register_buffer("turned", torch.rand(2, 3).T)
        self.register_buffer("scale", torch.rand(2), persistent=False)
        self.shift = torch.rand(4)[2:]

    def forward(self, x):
        return (self.first(x) + self.second(x)) * self.scale + self.shift


def digests(tree, path=""):
    if isinstance(tree, torch.Tensor):
        return {path: digest(tree.detach().numpy())}
    items = tree.items() if isinstance(tree, dict) else ()
    return {k: v for n, x in items for k, v in digests(x, f"{path}/{n}".lstrip("/")).items()}


def stable_baselines():
    from stable_baselines3 import SAC
    from stable_baselines3.common.save_util import load_from_zip_file

    model = SAC("MlpPolicy", "Pendulum-v1", learning_starts=2, policy_kwargs={"net_arch": [2]})
    model.learn(4).save(FOLDER / "sac.zip")
    _, state_dicts, variables = load_from_zip_file(FOLDER / "sac.zip")
    return {"sac.zip": state_dicts | {"pytorch_variables": variables}}


def nemo():
    """NeMo's own code packs these. It no longer compresses, nor writes a folder of weights."""
    sys.modules["nemo.lightning.one_logger_callback"] = mock.Mock()  # It is NVIDIA's telemetry.
    from nemo.core.connectors.save_restore_connector import SaveRestoreConnector

    connector, state = SaveRestoreConnector(), Net().state_dict()
    for name in "file.nemo", "folder.nemo":
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, connector.model_config_yaml).write_text("target: Net\n")
            if name == "file.nemo":
                connector._save_state_dict_to_disk(state, f"{folder}/model_weights.ckpt")
            else:
                dcp.save(state, checkpoint_id=f"{folder}/model_weights")
            connector._make_nemo_file_from_folder(str(FOLDER / name), folder)
    (FOLDER / "old.nemo").write_bytes(gzip.compress((FOLDER / "file.nemo").read_bytes()))
    return dict.fromkeys(["file.nemo", "folder.nemo", "old.nemo"], state)


def torch_files():
    net, example = Net().eval(), torch.ones(1, 3)
    with gzip.open(FOLDER / "net.pt.gz", "wb") as file:
        torch.save(net.state_dict(), file)
    program = torch.export.export(net, (example,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has the paths of the machine that made it.
    torch.export.save(program, FOLDER / "net.pt2")
    program = torch.export.load(FOLDER / "net.pt2")
    found = {
        "net.pt.gz": net.state_dict(),
        "net.pt2": {**program.state_dict, "constants": program.constants},
    }
    frozen = torch.jit.freeze(torch.jit.script(nn.Linear(3, 2).eval()))
    frozen.save(FOLDER / "frozen.pt")
    frozen._save_for_lite_interpreter(str(FOLDER / "mobile.ptl"))
    for name in "frozen.pt", "mobile.ptl":
        found[name] = {
            "constants": torch.jit.load(FOLDER / name).code_with_constants[1].const_mapping
        }
        drop_debug_information(FOLDER / name)
    return found


def drop_debug_information(path):
    """It has the paths of the machine that made the file, and torch loads the file without it."""
    with zipfile.ZipFile(path) as archive:
        members = [(each, archive.read(each)) for each in archive.infolist()]
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in members:
            if not member.filename.endswith(".debug_pkl"):
                archive.writestr(member, data)
    torch.jit.load(path)


def unread_files():
    import gguf
    import joblib
    import onnx
    import tensorflow as tf

    folder, array = FOLDER / "unread", np.arange(3, dtype=np.float32)
    folder.mkdir()
    graph = onnx.helper.make_graph([], "g", [], [], [onnx.numpy_helper.from_array(array, "w")])
    onnx.save(onnx.helper.make_model(graph), folder / "model.onnx")
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_tensor("w", array)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    for name, compress in ("plain", 0), ("zlib", 3), ("gzip", ("gzip", 3)):
        joblib.dump({"w": array}, folder / f"{name}.joblib", compress=compress)
    function = tf.function(lambda x: x * array).get_concrete_function(tf.TensorSpec([3]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    (folder / "model.tflite").write_bytes(converter.convert())
    (folder / "graph.pb").write_bytes(function.graph.as_graph_def().SerializeToString())
    with torch.package.PackageExporter(folder / "package.pt") as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "weights.pkl", torch.ones(3))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    trees = stable_baselines() | nemo() | torch_files()
    expected = {name: digests(tree) for name, tree in trees.items()}
    (FOLDER / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    unread_files()
