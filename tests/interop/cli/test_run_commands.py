"""`ckpt history` and `ckpt prune` in a bucket, and on a folder of TensorFlow's manager."""

import math

import pytest

from tests.cli.test_run_commands import diverging_run, page_data, table
from tests.helpers import python


def test_a_run_in_a_bucket(s3, ckpt, tmp_path):
    run = "s3://bucket/history"
    diverging_run(run, options=s3.options)
    flags = [f"--storage-option={n}={s3.settings[n]}" for n in ("endpoint_url", "key", "secret")]
    with s3.requests() as seen:
        saves = ckpt("history", run, "--json", *flags)["saves"]
    assert [save["finite"] for save in saves] == [True] * 4 + [False] * 2
    assert all(save["size"] > 100 for save in saves)
    assert not [path for _, path in seen if ".data-" in path or "ckpt-1" in path]
    ckpt("history", run, "-o", tmp_path / "page.html", *flags)
    assert [layer["turn"] for layer in page_data(tmp_path / "page.html")["layers"]] == [None, 4]
    assert "Deleted 4 saves" in ckpt("prune", run, "--keep", 1, *flags)
    assert [row[0] for row in table(ckpt("history", run, *flags))[1:-1]] == ["ckpt-4", "ckpt-6"]


def test_a_run_of_tensorflows_manager(ckpt, tmp_path):
    python(
        "-c",
        f"""
import tensorflow as tf
net = tf.Module()
net.kernel, net.bias = tf.Variable([3.0]), tf.Variable([4.0])
opt = tf.compat.v1.train.AdamOptimizer(0.0)
opt.apply_gradients([(tf.ones(1), net.kernel)])
manager = tf.train.CheckpointManager(tf.train.Checkpoint(net=net, opt=opt), {str(tmp_path)!r}, 3)
for bias in 1, 4, 0, float("nan"):
    net.bias.assign([bias])
    manager.save()
""",
    )
    ckpt("history", tmp_path, "-o", tmp_path / "page.html")
    data = page_data(tmp_path / "page.html")
    [layer] = data["layers"]
    assert list(map(float, layer["values"])) == pytest.approx([5, 3, math.nan], nan_ok=True)
    assert data["numbers"] == [2, 3, 4]
    assert [save["finite"] for save in data["saves"]] == [True, True, False]
    assert ckpt("prune", tmp_path, "--keep", 1, "--json")["deleted"] == [f"{tmp_path}/ckpt-2"]
