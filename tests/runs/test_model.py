"""Random lives of a run, held against what a manager promises.

The model reads no records. Each save holds a serial number, so after every event the model sees
which saves each folder has, and asks of each one that went whether it was allowed to go.
`CHECKPOINT_SEEDS=1000` runs more lives.
"""

import contextlib
import itertools
import os
import random
import shutil
import signal
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import checkpoint
from checkpoint import Checkpoint, CheckpointManager, CheckpointOptions, StorageError, UsageError
from checkpoint.cli.commands import main
from tests.crashes import before_each_operation
from tests.helpers import QUICK, VALUE, damage
from tests.runs.outages import outage, wait_for_copies

SEEDS = int(os.environ.get("CHECKPOINT_SEEDS", 40 if QUICK else 200))
EVENTS = 50


class Entry(NamedTuple):
    serial: int
    name: str
    metric: float | None
    is_finite: bool

    @property
    def number(self):
        return int(self.name.removeprefix("ckpt-"))


class Model:
    """The saves in each folder, and the promises about them."""

    def __init__(self, folders, keep_best, best_mode, keep_every):
        self.folders, self.keep_best, self.keep_every = folders, keep_best, keep_every
        self.sign = 1 if best_mode == "min" else -1
        self.saves = {folder: set() for folder in folders}
        self.tried = {}  # By serial: the metric, and whether the weights were finite.
        self.copied = set()  # Those that have been whole in the mirror.
        self.by_given_number = set()
        self.maybe_found = set()  # By a manager whose save may have been killed or refused.
        # The others hold pairs of a folder and a save.
        self.damaged, self.known_damaged = set(), set()
        self.found = {}  # With the serial that a manager saved without having restored.
        self._serials = {}

    def look(self, folder):
        for index in folder.glob("*.index"):
            if (content := index.read_bytes()) not in self._serials:
                value = checkpoint.load_variable(index.with_suffix(""), "serial" + VALUE)
                self._serials[content] = int(value)
            serial = self._serials[content]
            yield Entry(serial, index.stem, *self.tried[serial])

    def pairs(self):
        return {(folder, save) for folder, saves in self.saves.items() for save in saves}

    def whole(self, *folders):
        return {s for f, s in self.pairs() - self.damaged if f in (folders or self.folders)}

    def rank(self, save):
        return self.sign * save.metric, save.serial

    def is_milestone(self, save):
        return self.keep_every and save.number % self.keep_every == 0

    def reasons(self, save, others, keep):
        """Return why `save` is wanted beside `others`."""
        newer = [other for other in others if other.serial > save.serial]
        rivals = [other for other in others if other.metric is not None]
        reasons = {
            "newest": len(newer) < keep,
            "best": save.metric is not None
            and sum(self.rank(other) < self.rank(save) for other in rivals) < self.keep_best,
            "last finite": save.is_finite and not any(other.is_finite for other in newer),
            "milestone": self.is_milestone(save),
        }
        return {reason for reason, holds in reasons.items() if holds}

    def check_losses(self, keep, untouchable, known_damaged):
        before, self.saves = self.saves, {f: set(self.look(f)) for f in self.folders}
        for folder, now in self.saves.items():
            gone, names = before[folder] - now, {save.name for save in now}
            replaced = {save for save in gone if save.name in names}
            for save in gone:
                what = f"{folder.name} lost {save}, and has {sorted(now)}"
                is_damaged = (folder, save) in self.damaged
                heirs = [
                    s for s in self.copied | now if s.name == save.name and s.serial > save.serial
                ]
                if not (is_damaged and heirs):
                    assert (folder, save) not in untouchable, f"an earlier run's: {what}"
                if is_damaged:
                    continue
                others = [other for other in now if (folder, other) not in known_damaged]
                reasons = self.reasons(save, others, keep)
                # A better one may have outranked it, and been replaced only then.
                if "best" not in self.reasons(save, {*others, *replaced}, keep):
                    reasons -= {"best"}
                if heirs:  # Its number was saved again.
                    reasons -= {"newest"} if save.is_finite else {"newest", "milestone"}
                    if any(heir.serial in self.by_given_number for heir in heirs):
                        reasons -= {"best", "milestone"}
                elif folder != self.folders[-1]:
                    assert save in self.copied, f"it had no copy: {what}"
                assert not reasons, f"{reasons}: {what}"

    def check_nothing_is_left_over(self, keep):
        for folder, now in self.saves.items():
            ordinary = self.whole(folder) - self.maybe_found
            ordinary -= set(filter(self.is_milestone, now))  # They need not take up a place.
            for save in ordinary:
                assert self.reasons(save, ordinary, keep), f"{folder.name}: {save} of {sorted(now)}"
            names = {path.name.partition(".")[0] for path in folder.iterdir()}
            assert names == {"checkpoint", *(save.name for save in now)}


class Life:
    """One run, with all that happens to it."""

    def __init__(self, seed, root):
        self.random = rng = random.Random(seed)
        self.folder, self.journal = root / "run", root / "journal"
        self.mirror = root / "mirror" if rng.random() < 0.7 else None
        self.rules = {
            "keep_best": rng.choice([0, 1, 2]),
            "best_mode": rng.choice(["min", "max"]),
            "keep_every": rng.choice([None, 5]),
        }
        self.model = Model([self.folder, *filter(None, [self.mirror])], **self.rules)
        self.mask = rng.choice([0, -np.inf])
        self.share_of_given_numbers = rng.choice([0, 0, 0.3, 1])
        self.serials = itertools.count(1)
        self.outage = None  # How many calls to the mirror succeed in each event.
        self.is_in_sync = False
        self.start()

    def start(self):
        rng = self.random
        self.keep = rng.choice([1, 2, 3])
        self.root = Checkpoint(
            serial=np.array(0), weights=np.zeros(2), mask=np.full(3, self.mask), base=np.ones(9000)
        )
        options = CheckpointOptions(
            enable_async=rng.random() < 0.3, incremental=rng.random() < 0.3, threads=1
        )
        self.manager = CheckpointManager(
            self.root, self.folder, self.keep, mirror=self.mirror, options=options, **self.rules
        )
        self.unclaimed = self.model.pairs()  # Until the manager restores or saves.
        self.has_past, self.last_number = False, 0
        self.model.known_damaged = set()

    @contextlib.contextmanager
    def event(self, keep=None):
        """Run the block as the mirror now is, and then check what has gone."""
        model, replace = self.model, os.replace

        def noting_copies(source, target):
            replace(source, target)
            if str(target).startswith(str(self.mirror)) and str(target).endswith(".index"):
                with self.journal.open("a") as journal:
                    print(os.path.basename(target).removesuffix(".index"), file=journal)

        self.journal.write_text("")
        with (
            warnings.catch_warnings(record=True) as self.warnings,
            mock.patch.object(os, "replace", noting_copies),
            outage(self.mirror, self.outage),
        ):
            warnings.simplefilter("always")
            yield
        named = {s.name: s for s in (*model.saves[self.folder], *model.look(self.folder))}
        model.copied |= {named[name] for name in self.journal.read_text().split()}
        if keep:  # Pruning knows only what the folder says.
            model.check_losses(keep, model.found, set())
        else:
            model.check_losses(self.keep, {*model.found, *self.unclaimed}, model.known_damaged)

    def prepare_save(self):
        rng, model = self.random, self.model
        serial, number = next(self.serials), None
        if rng.random() < self.share_of_given_numbers:
            number = max(1, self.last_number + rng.choice([1, 1, 1, 2, 3, 0, -1]))
            self.last_number = number
            model.by_given_number.add(serial)
        self.root.serial[...] = self.root.weights[0] = serial
        metric = rng.randrange(20) if rng.random() < 0.6 else None
        model.tried[serial] = metric, bool(np.isfinite(self.root.weights).all())
        model.maybe_found |= {save for _, save in self.unclaimed}
        self.is_in_sync = False

        def save():
            try:
                self.manager.save(number, metric=metric)
                self.root.sync()
            except UsageError as error:
                self.check_refusal(str(error), number)
                return False
            return True

        return serial, save

    def check_refusal(self, message, number):
        if "last finite" in message:
            assert not np.isfinite(self.root.weights).all()
            saves = [
                save
                for save in self.model.copied.union(*self.model.saves.values())
                if save.is_finite
            ]
        else:
            saves = self.model.maybe_found
        assert any(f"/{s.name}" in message and number in (None, s.number) for s in saves), message

    def note_save(self, serial):
        """Return the save, if it was committed."""
        saves = [save for save in self.model.saves[self.folder] if save.serial == serial]
        if saves:
            self.model.found = dict.fromkeys(self.unclaimed, serial) | self.model.found
            self.unclaimed, self.has_past = set(), True
        return saves[0] if saves else None

    def save(self):
        serial, save = self.prepare_save()
        with self.event():
            is_saved = save()
        assert is_saved == bool(self.note_save(serial))
        if is_saved and self.outage is None:
            self.sync(after_a_save=True)

    def sync(self, after_a_save=False):
        model, failure = self.model, None
        with self.event():
            try:
                self.manager.sync()
            except checkpoint.CheckpointError as error:
                failure = error
        if isinstance(failure, UsageError):  # A name was taken while the mirror was not seen.
            assert any(f"/{save.name} is kept" in str(failure) for save in model.maybe_found)
        elif isinstance(failure, StorageError):
            assert self.outage is not None, failure
        elif failure:
            assert any(f"/{save.name}." in str(failure) for _, save in model.damaged), failure
        elif after_a_save:
            assert not self.mirror or model.whole(self.folder) <= model.copied
            model.check_nothing_is_left_over(self.keep)
            self.check_answers()
            self.is_in_sync = True

    def check_answers(self):
        model, manager = self.model, self.manager
        saves = model.whole()
        assert os.path.basename(manager.latest_checkpoint) == max(saves).name
        if not model.damaged:
            finite = max((save for save in saves if save.is_finite), default=None)
            assert os.path.basename(manager.last_finite_checkpoint or "") == getattr(
                finite, "name", ""
            )
            best = min((s for s in saves if s.metric is not None), key=model.rank, default=None)
            assert os.path.basename(manager.best_checkpoint or "") == getattr(best, "name", "")

    def kill(self):
        """A child saves, and is killed before one of its file operations."""
        serial, save = self.prepare_save()
        countdown = itertools.count(self.random.randrange(260 if self.mirror else 80), -1)

        def strike(*_):
            if next(countdown) <= 0:
                os.kill(os.getpid(), signal.SIGKILL)

        with self.event():
            if not (child := os.fork()):
                try:
                    with before_each_operation(strike):
                        save()
                        wait_for_copies()
                    os._exit(0)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)
        self.note_save(serial)
        self.restart()

    def restart(self):
        self.start()
        if self.random.random() < 0.85:
            self.resume()

    def resume(self):
        model, failure = self.model, None
        self.outage = self.outage and 0  # So that the model knows what the resume could see.
        seen = model.folders if self.outage is None else [self.folder]
        with self.event():
            try:
                path = self.manager.restore_or_initialize()
            except (StorageError, checkpoint.CorruptCheckpointError) as error:
                path, failure = None, error
        if not (whole := model.whole(*seen)):
            is_first_run = seen == model.folders and not model.pairs()
            assert path is None and is_first_run == (failure is None), failure
            return
        newest = max(whole)
        assert path and self.root.serial == newest.serial, (path, failure, newest)
        said = " ".join(str(each.message) for each in self.warnings)
        assert "turned" not in said if newest.is_finite else "turned" in said or model.damaged
        passed = {(f, s) for f, s in model.damaged if f in seen and s.serial > newest.serial}
        model.known_damaged = passed
        self.note_restore(newest)

    def note_restore(self, save):
        self.unclaimed, self.has_past, self.last_number = set(), True, save.number

    def go_back(self):
        if pairs := sorted(self.model.pairs() - self.model.damaged):
            folder, save = self.random.choice(pairs)
            self.root.restore(folder / save.name)
            self.note_restore(save)

    def turn(self):
        if self.has_past:  # Weights that were never saved as finite are like a mask.
            self.root.weights[1] = self.random.choice([np.nan, np.inf])

    def recover(self):
        self.root.weights[1] = 1e300

    def damage(self):
        if pairs := sorted(self.model.pairs() - self.model.damaged, key=lambda pair: pair[::-1]):
            folder, save = self.random.choice([*pairs, *pairs[-2:] * 3])
            damage(folder / save.name, "weights" + VALUE)
            self.model.damaged.add((folder, save))

    def prune(self):
        folder = self.random.choice(self.model.folders if self.is_in_sync else [self.folder])
        keep, self.outage = self.random.choice([1, 2]), None
        if self.model.saves[folder]:
            with self.event(keep), pytest.raises(SystemExit, match="^0$"):
                main(["prune", str(folder), "--keep", str(keep)])

    def lose_the_disk(self):
        if self.mirror:
            shutil.rmtree(self.folder, ignore_errors=True)
            model = self.model
            model.saves[self.folder] = set()
            # A start that left no trace in the mirror has never happened.
            last = max((save.serial for save in model.copied), default=0)
            model.found = {pair: serial for pair, serial in model.found.items() if serial <= last}
            self.restart()

    def change_the_weather(self):
        if self.mirror:
            is_up = self.outage is None
            self.outage = self.random.choice([0, self.random.randrange(150)]) if is_up else None

    def live(self):
        weights = {
            self.save: 20,
            self.kill: 4,
            self.restart: 3,
            self.sync: 1,
            self.go_back: 1,
            self.turn: 3,
            self.recover: 1,
            self.damage: self.random.choice([0, 2]),
            self.prune: 1,
            self.lose_the_disk: 1,
            self.change_the_weather: 4,
        }
        for happen in self.random.choices(list(weights), list(weights.values()), k=EVENTS):
            happen()
            saves = [[(s.serial, s.number) for s in sorted(x)] for x in self.model.saves.values()]
            print(happen.__name__, self.keep, self.outage, self.root.weights, *saves)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_save_that_is_wanted_is_ever_lost(seed, folder_in_memory):
    Life(seed, folder_in_memory).live()
