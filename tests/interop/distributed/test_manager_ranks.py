"""A manager's decisions are the same on every rank."""

import types
import warnings

import numpy as np

from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, load
from checkpoint.manager import schedule
from tests.interop.launching import launch, start_torch
from tests.manager.test_manager import kept


def with_clocks_of_their_own(rank, size, port, folder):
    """Only the last rank's weights turn, and each rank's clock runs at another speed."""
    dist, run = start_torch(rank, size, port), Checkpoint(w=np.zeros(50_000), step=0)
    now = [0]
    schedule.time = types.SimpleNamespace(monotonic=lambda: now[0])
    options = CheckpointOptions(process_group=True, enable_async=True)
    manager = CheckpointManager(
        run, f"{folder}/run", 1, save_interval_secs=2500, mirror=f"{folder}/copy", options=options
    )
    manager.restore_or_initialize()
    saved = []
    with warnings.catch_warnings(record=True) as caught:
        for run.step in range(12):
            now[0] += 1000 * (1 + 2 * rank)
            run.w[-1] = np.nan if run.step > 4 and rank == size - 1 else 1
            saved += [run.step] * bool(manager.save(run.step))
        manager.sync()
    dist.barrier()
    print(saved, manager.last_finite_checkpoint[-6:], sum("turned" in str(w) for w in caught))


def test_all_ranks_save_by_the_leaders_clock_and_any_rank_can_pin(tmp_path):
    outputs = launch(with_clocks_of_their_own, 3, tmp_path)
    said = [output.splitlines()[-1] for output in outputs]
    assert said == [f"[0, 3, 6, 9] ckpt-3 {warnings}" for warnings in (1, 0, 0)]
    assert kept(tmp_path / "run") == kept(tmp_path / "copy") == [3, 9]
    assert load(tmp_path / "copy" / "ckpt-3")["step"] == 3
