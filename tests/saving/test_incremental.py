"""Saves that share the data files of unchanged tensors."""

import errno
import itertools
import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions
from checkpoint.formats.bundle import series, sharing, stored_digests
from checkpoint.formats.common.checksum import crc32c
from checkpoint.storage import system
from checkpoint.storage.local import LocalStorage
from tests.helpers import continuing, python
from trackable import Variable

INCREMENTAL = CheckpointOptions(incremental=True, durable=False)


def state(base=1 << 20):
    random = np.random.default_rng(0)
    return {"base": random.random(base), "head": random.random(1000)}


def disk_use(folder):
    files = [path.stat() for path in Path(folder).rglob("*") if path.is_file()]
    return sum({each.st_ino: each.st_size for each in files}.values())


def largest(prefix):
    return max(Path(prefix).parent.glob(Path(prefix).name + ".data-*"), key=os.path.getsize)


def assert_holds(prefix, expected):
    found = checkpoint.load(prefix, exclude="save_counter" if "ckpt-" in str(prefix) else None)
    assert {name: found[name].tobytes() for name in expected} == {
        name: np.asarray(value).tobytes() for name, value in expected.items()
    }


def forget():
    """Leave this process knowing as little as a new one."""
    stored_digests._known.clear()


@pytest.mark.parametrize("names", [("a-1", "a-2"), ("step-9/m", "step-10/m"), ("a", "a")])
@pytest.mark.parametrize("background", [False, True])
def test_a_later_save_adds_only_what_changed_and_stands_alone(tmp_path, names, background):
    live, options = state(), CheckpointOptions(incremental=True, enable_async=background)
    saver = Checkpoint(**live)
    first = saver.write(tmp_path / names[0], options)
    saver.sync()
    before, file = disk_use(tmp_path), largest(first).stat().st_ino
    live["head"] += 1
    second = saver.write(tmp_path / names[1], options)
    saver.sync()
    assert disk_use(tmp_path) - before < 1.1 * live["head"].nbytes
    assert largest(second).stat().st_ino == file
    if first != second:
        checkpoint.remove_checkpoint(first)
    assert_holds(second, live)


@pytest.mark.parametrize(
    "resume_and_save",
    [
        "saves = checkpoint.CheckpointManager(run, '.', 3); saves.restore_or_initialize(); "
        "run.n += 1; saves.save(options=options)",
        "run.restore(checkpoint.latest_checkpoint('.')); run.n += 1; run.save('ckpt', options)",
        "run.read('ckpt-1' if os.listdir() else None); "
        "run.n += 1; run.write(f'ckpt-{run.n}', options)",
    ],
    ids=["manager", "save", "write"],
)
def test_a_new_process_shares_with_the_save_that_it_resumed(tmp_path, resume_and_save):
    program = f"""if True:
        import os, numpy as np, checkpoint
        options = checkpoint.CheckpointOptions(incremental=True)
        run = checkpoint.Checkpoint(base=np.arange(1e5), n=0)
        {resume_and_save}
    """
    for _ in range(2):
        python("-c", program, cwd=tmp_path)
    assert largest(tmp_path / "ckpt-2").samefile(largest(tmp_path / "ckpt-1"))
    assert checkpoint.load(tmp_path / "ckpt-2")["n"] == 2


@pytest.mark.parametrize("earlier_saves", [1, 2])
def test_a_change_that_keeps_the_checksum_is_seen(tmp_path, earlier_saves):
    saver = Checkpoint(**(live := state()))
    for number in range(earlier_saves):
        saver.write(tmp_path / f"c{number}", INCREMENTAL)
    raw = live["base"].view(np.uint8)
    before = crc32c(raw.data)
    raw[5000:5005] ^= np.frombuffer(
        bytes.fromhex("f176ec0501"), np.uint8
    )  # The CRC's own polynomial.
    assert crc32c(raw.data) == before
    assert_holds(saver.write(tmp_path / "c9", INCREMENTAL), live)


def test_a_file_that_is_mostly_dead_is_left_behind(tmp_path):
    live = state(100_000) | {"moments": np.zeros(500_000)}
    saver = Checkpoint(**live)
    for _ in range(3):
        live["moments"] += 1
        last = saver.save(tmp_path / "ckpt", INCREMENTAL)
    files = list(tmp_path.glob("ckpt-3.data-*"))
    assert sorted(file.stat().st_nlink for file in files) == [1, 2, 3]
    assert sum(map(os.path.getsize, files)) < 1.01 * sum(each.nbytes for each in live.values())
    assert_holds(last, live)


def damage(file, keeps_its_time=True):
    status = file.stat()
    with open(file, "r+b") as opened:
        opened.seek(5000)
        opened.write(b"damage")
    tick = 100 if os.name == "nt" else 1  # The least change of a file's time.
    os.utime(file, ns=(0, status.st_mtime_ns + tick * (not keeps_its_time)))


@pytest.mark.parametrize("keeps_its_time", [False, True])
def test_a_damaged_shared_file_is_noticed_and_written_afresh(tmp_path, caplog, keeps_its_time):
    live = state()
    manager = CheckpointManager(Checkpoint(**live), tmp_path, None, options=INCREMENTAL)
    manager.save()
    damage(largest(manager.save()), keeps_its_time)
    for _ in range(series.MOST_SHARES_BETWEEN_CHECKS if keeps_its_time else 1):
        last = manager.save()
    assert_holds(last, live)
    assert caplog.text.count("is damaged") == 1


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("kept", [1, 2, 3])
@pytest.mark.parametrize("saves_before", range(1, 6))
def test_damage_does_not_outlast_the_kept_saves(tmp_path, by_hand, kept, saves_before):
    saver, saves = Checkpoint(**(live := state(50_000))), []
    manager = CheckpointManager(saver, tmp_path, kept, options=INCREMENTAL)
    for number in range(saves_before + kept):
        if number == saves_before:
            damage(largest(saves[-1]))
        live["head"] += 1
        saves.append(
            saver.write(tmp_path / f"c{number}", INCREMENTAL) if by_hand else manager.save()
        )
        if by_hand and number >= kept:
            checkpoint.remove_checkpoint(saves[number - kept])
    assert_holds(saves[-1], live)


@pytest.mark.parametrize(
    "kept, checking", [(1, list(range(2, 14))), (3, [2, 5, 8, 11]), (None, [2, 12])]
)
def test_a_shared_file_is_read_from_the_disk_no_more_often_than_that_takes(
    tmp_path, monkeypatch, kept, checking
):
    saver, found = Checkpoint(base=np.arange(1e5)), []
    monkeypatch.setattr(system, "drop_from_cache", lambda _: found.append(int(saver.save_counter)))
    manager = CheckpointManager(saver, tmp_path, kept, options=INCREMENTAL)
    for _ in range(13):
        manager.save()
    assert found == checking


@pytest.mark.parametrize("refusals, next_link", [(1, 3), (2, 13), (3, 23)])
def test_sharing_goes_on_after_a_refused_link(tmp_path, monkeypatch, caplog, refusals, next_link):
    saver, link, refused = Checkpoint(**(live := state(50_000))), os.link, set()

    def refuse(source, target):
        if len(refused) < refusals or int(saver.save_counter) in refused:
            refused.add(int(saver.save_counter))
            raise OSError(errno.EIO, "a passing fault")
        link(source, target)

    monkeypatch.setattr(os, "link", refuse)
    saves = [saver.save(tmp_path / "ckpt", INCREMENTAL) for _ in range(next_link + 1)]
    pairs = enumerate(itertools.pairwise(map(largest, saves)), 2)
    assert [n for n, (old, new) in pairs if old.samefile(new)] == [next_link, next_link + 1]
    assert caplog.text.count("was refused") == 1
    assert_holds(saves[-1], live)


def test_without_links_or_with_a_broken_earlier_save_everything_is_written(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    saver = Checkpoint(**(live := state()))
    saver.read(Checkpoint(**live).write(tmp_path / "c0", INCREMENTAL))
    (tmp_path / "c0.index").write_bytes(b"no index")
    assert_holds(saver.write(tmp_path / "c1", INCREMENTAL), live)
    monkeypatch.setattr(os, "link", refuse)
    for name in "c2", "c3":
        assert_holds(saver.write(tmp_path / name, INCREMENTAL), live)
        assert largest(tmp_path / name).stat().st_nlink == 1


@pytest.mark.parametrize("event", ["deleted", "replaced"])
def test_the_earlier_save_may_go_while_it_is_compared(tmp_path, monkeypatch, event):
    live, share = state(), LocalStorage.share
    saver = Checkpoint(**live)
    first = saver.write(tmp_path / "c0", INCREMENTAL)

    def interfere(storage, source, target):
        checkpoint.remove_checkpoint(first)
        if event == "replaced":
            Checkpoint(**{name: 0 * each for name, each in live.items()}).write(first)
        return share(storage, source, target)

    monkeypatch.setattr(LocalStorage, "share", interfere)
    assert_holds(saver.write(tmp_path / "c1", INCREMENTAL), live)
    if event == "deleted":
        assert not list(tmp_path.glob("c0.*"))
    else:
        assert not checkpoint.load(first)["base"].any()


def test_slices_are_shared_within_the_limit_on_a_files_size(tmp_path):
    live, options = state(), CheckpointOptions(incremental=True, max_shard_size=1 << 21)
    saver = Checkpoint(**live)
    saver.write(tmp_path / "c0", options)
    live["base"][-1] = 5
    assert_holds(saver.write(tmp_path / "c1", options), live)
    files = [each.stat() for each in tmp_path.glob("c1.data-*")]
    assert max(f.st_size for f in files) <= 1 << 21 and sum(f.st_nlink == 2 for f in files) >= 3


def test_the_number_of_files_stays_bounded(tmp_path):
    live = {f"w{i}": np.zeros(1000) for i in range(200)}
    manager = CheckpointManager(Checkpoint(**live), tmp_path, 1, options=INCREMENTAL)
    for array in list(live.values())[:50]:
        array += 1
        last = manager.save()
    assert len(list(tmp_path.glob("*.data-*"))) <= sharing._MOST_SHARED_FILES + 2
    assert_holds(last, live)


class Run(RuleBasedStateMachine):
    """Whatever happens between and during saves, each kept one has the state of its time."""

    def __init__(self):
        super().__init__()
        self.folder, self.expected, self.has_saved = tempfile.mkdtemp(), {}, False
        self.live = self.new_values()
        self.restart(resume=False)

    def new_values(self):
        return {
            "big": Variable(np.arange(600_000, dtype="f4"), trainable=False),
            "small": Variable(np.arange(2000, dtype="f4")),
            "transposed": np.ones((150, 140)).T,
            "tiny": np.ones(3),
        }

    def bytes_of(self, name):
        return np.asarray(self.live[name]).ravel("K").view(np.uint8)

    def teardown(self):
        self.manager.sync()
        shutil.rmtree(self.folder)

    @rule(
        name=st.sampled_from(["big", "small", "transposed", "tiny"]),
        at=st.integers(0),
        twice=st.booleans(),
    )
    def change(self, name, at, twice):
        for _ in range(1 + twice):
            self.bytes_of(name)[at % len(self.bytes_of(name))] ^= 1

    @rule(frozen=st.booleans())
    def freeze(self, frozen):
        self.live["big"].trainable = not frozen

    @rule(background=st.booleans(), overwrite=st.booleans())
    def save(self, background, overwrite):
        options = CheckpointOptions(incremental=True, durable=False, enable_async=background)
        values = {name: np.array(each, order="C") for name, each in self.live.items()}
        self.expected[self.manager.save(1 if overwrite else None, options=options)] = values
        self.has_saved = True
        self.bytes_of("small")[0] ^= 1

    @rule(resume=st.booleans())
    def restart(self, resume):
        forget()
        self.live = self.new_values() if resume else self.live
        self.manager = continuing(CheckpointManager(Checkpoint(**self.live), self.folder, 3))
        if resume and (resumed := self.manager.restore_or_initialize()):
            assert_holds(resumed, self.live)

    @precondition(lambda _: hasattr(os, "fork"))
    @rule(calls=st.integers(0, 12))
    def killed_save(self, calls):
        """A child saves, and dies just before one of its changes to the folder."""
        values = {name: np.array(each, order="C") for name, each in self.live.items()}
        number = 1000 + len(self.expected)
        self.expected[os.path.join(self.folder, f"ckpt-{number}")] = values
        if (child := os.fork()) == 0:
            countdown = iter(range(calls))

            def dying(function):
                def call(*arguments, **keywords):
                    if next(countdown, None) is None:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return function(*arguments, **keywords)

                return call

            try:
                os.link, os.replace, os.unlink = map(dying, (os.link, os.replace, os.unlink))
                self.manager.save(number, options=INCREMENTAL)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)

    @invariant()
    def each_save_has_the_state_of_its_time(self):
        self.manager.sync()
        indexes = list(Path(self.folder).glob("*.index"))
        assert indexes or not self.has_saved
        for index in indexes:
            prefix = str(index.with_suffix(""))
            assert_holds(prefix, self.expected[prefix])


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=25, stateful_step_count=25)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_other_saves_keep_their_mode_and_a_backup_stays_its_own(tmp_path):
    saver = Checkpoint(**state())
    backup = saver.write(tmp_path / "backup")
    first, second = (saver.write(tmp_path / name, INCREMENTAL) for name in ("c-1", "c-2"))
    assert largest(backup).stat().st_nlink == 1
    os.chmod(first + ".index", 0o600)
    before = largest(second).stat().st_mode
    saver.write(first, INCREMENTAL)
    assert largest(second).stat().st_mode == before
    assert os.stat(first + ".index").st_mode & 0o777 == 0o600
