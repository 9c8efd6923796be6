"""The one listing of a folder's saves. Each naming scheme is a method that yields the newest first.

They are generators, so that finding the newest save in a bucket takes only a few requests.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator

from checkpoint.errors import CheckpointNotFoundError
from checkpoint.formats import registry
from checkpoint.formats.bundle.index import DATA_SUFFIX, INDEX_SUFFIX, TRAINERS_PREFIX
from checkpoint.formats.v1.shard_names import BESIDE_A_CHECKPOINT, V1_SHARD, has_footer
from checkpoint.runs.records import Records
from checkpoint.runs.save_folder import NAMED_SUFFIX, TRAINERS_STATE_FILE, SaveFolder
from checkpoint.runs.saves import Save, State
from checkpoint.runs.state_paths import exists, is_another_programs, is_inside, listed_path
from checkpoint.storage import Storage, pathnames
from checkpoint.storage.interface import DanglingLink
from checkpoint.support.phrases import natural

_STEP_FOLDER = re.compile(r"(\D*|.*_)([0-9]{1,18})")
_TRAINERS_FILE = re.compile(r".*(epoch|step)=[0-9].*|last(-v[0-9]+)?\.ckpt")
_TEMPORARY = re.compile("(?<![a-z])tmp", re.IGNORECASE)


class Listing:
    """One look at a folder. It lists the folder's names at most once."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage, self._folder = storage, folder

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(self._storage.names_in(self._folder))

    def _path(self, *names: str) -> str:
        return pathnames.join(self._folder, *names)

    def has_prefix(self, name: str) -> bool:
        """Tell whether a checkpoint is there. For most, that takes no request of its own."""
        return name + INDEX_SUFFIX in self.names or exists(self._storage, self._path(name))

    def prefixes(self, records: Records, series: str | None = None) -> Iterator[Save]:
        """Yield TensorFlow's kind of saves: those in the folder's records, and then any others.

        A manager gives its `series`, the name before the number. It gets no unrecorded save of
        another name, and none that lies outside its folder.
        """
        seen = set()
        for save in self._recorded(records, may_lie_outside=series is None):
            seen.add(save.path)
            yield save
        others = self._scanned(seen) if series is None else self._numbered(series)
        yield from (save for save in others if save.path not in seen)

    def _recorded(self, records: Records, may_lie_outside: bool) -> Iterator[Save]:
        for position, save in enumerate(records.newest_first()):
            name, path = save.name, self._path(save.name)
            found: str | None = None
            if position and name + INDEX_SUFFIX in self.names:
                found = path
            elif may_lie_outside:
                found = listed_path(self._storage, self._folder, name)
            elif is_inside(self._storage, self._folder, name) and exists(self._storage, path):
                found = path
            if found:
                yield save._replace(path=found)
            elif records.listed and not position:  # That an older one is gone is no news.
                yield save._replace(path=path, state=State.MISSING)

    def _numbered(self, series: str) -> Iterator[Save]:
        subfolder, base = pathnames.split(series)
        ours = re.compile(rf"({re.escape(base)}-([0-9]+)){re.escape(INDEX_SUFFIX)}")
        names = self._storage.names_in(self._path(subfolder)) if subfolder else self.names
        numbered = [(int(m[2]), m[1]) for m in map(ours.fullmatch, names) if m]
        for _, name in sorted(numbered, reverse=True):
            yield Save(name := pathnames.join(subfolder, name), path=self._path(name))

    def _scanned(self, seen: set[str]) -> list[Save]:
        """Names that differ only in their numbers go by those, since copying changes times."""
        times = dict(self._checkpoint_times(seen))
        series = {name: re.sub("[0-9]+", "0", V1_SHARD.sub("", name)) for name in times}
        newest: dict[str, float] = {}
        for name, time in times.items():
            newest[series[name]] = max(time, newest.get(series[name], time))
        names = sorted(times, key=lambda n: (newest[series[n]], series[n], natural(n)))
        return [Save(name, times[name], path=self._path(name)) for name in reversed(names)]

    def _checkpoint_times(self, seen: set[str]) -> Iterator[tuple[str, float]]:
        storage = self._storage
        # A V1 file is known only by its footer, which costs a request for each file.
        has_indexes = any(name.endswith(INDEX_SUFFIX) for name in self.names)
        looks_for_v1 = storage.tuning.cheap_to_open or not has_indexes
        for name in sorted(self.names):
            path, is_index = self._path(name), name.endswith(INDEX_SUFFIX)
            if is_index and path.removesuffix(INDEX_SUFFIX) in seen:
                continue  # In a bucket, its time would cost two requests.
            # A link that leads nowhere matters only if it has the name of a checkpoint.
            with contextlib.suppress(FileNotFoundError, *(() if is_index else (DanglingLink,))):
                if is_index:
                    if self._is_index_of_a_save(name):
                        yield name.removesuffix(INDEX_SUFFIX), storage.modified(path)
                elif (
                    looks_for_v1
                    and not BESIDE_A_CHECKPOINT.search(name)
                    and storage.is_file(path)
                    and has_footer(storage, path)
                ):
                    yield V1_SHARD.sub(r"-?????-of-\2", name), storage.modified(path)

    @functools.cached_property
    def _data_files(self) -> dict[str, str]:
        """One of the data files of each prefix."""
        return {DATA_SUFFIX.sub("", name): name for name in self.names if DATA_SUFFIX.search(name)}

    def _is_index_of_a_save(self, name: str) -> bool:
        is_macos_sidecar = name.startswith("._")
        if is_macos_sidecar or not self._storage.is_file(self._path(name)):
            return False
        data = self._data_files.get(name.removesuffix(INDEX_SUFFIX), "")
        return not is_another_programs(self._storage, self._path(name), [data])

    def folders(self) -> Iterator[Save]:
        """Yield the saves that are each a folder, or a trainer's file, however they are named."""
        yield from self.step_folders()
        yield from self.named_saves()

    def step_folders(self, stem: str | None = None) -> Iterator[Save]:
        """Yield the folders whose names end in their step, such as `100` or `checkpoint-100`.

        Without the `stem` before the number, all such names must have the same one.
        """
        steps = [m for m in map(_STEP_FOLDER.fullmatch, self.names) if m]
        steps = [m for m in steps if (m[1] == stem if stem else not _TEMPORARY.search(m[0]))]
        # A stem such as `gpt2_` counts only if it is the one kind, since logs have such names too.
        steps = [m for m in steps if not any(map(str.isdigit, m[1]))] or steps
        if len({match[1] for match in steps}) == 1:
            names = [m[0] for m in sorted(steps, key=lambda m: (int(m[2]), m[0]), reverse=True)]
            for name, previous in itertools.zip_longest(names, names[1:]):
                if save := self._step_folder(name, previous and self._path(previous)):
                    yield save

    def _step_folder(self, name: str, previous: str | None) -> Save | None:
        path = self._path(name)
        try:
            if registry.is_marked(self._storage, path):
                if registry.is_unfinished(self._storage, path, previous):
                    return Save(name, path=path, state=State.UNFINISHED)
                return Save(name, path=path)
            if not (save := self._trainers_save(name)) and self._storage.is_folder(path):
                return self._stock_save(name)
        except DanglingLink:
            return Save(name, path=path, state=State.MISSING)
        return save

    def _stock_save(self, name: str) -> Save:
        """A trainer's own folder stands for its weights."""
        names = set(self._storage.names_in(self._path(name)))
        weights = registry.usual_name_among(names) if TRAINERS_STATE_FILE in names else None
        if weights:
            return Save(name, path=self._path(name, weights))
        with contextlib.suppress(CheckpointNotFoundError):  # It may be unfinished.
            if found := registry.checkpoint_among(self._storage, self._path(name), names):
                return Save(name, path=found)
        return Save(name, path=self._path(name), state=State.UNKNOWN)

    def named_saves(self) -> list[Save]:
        """Return a trainer's files and our folders, whose names say little of their order."""
        names = [name for name in sorted(self.names) if name.endswith(NAMED_SUFFIX)]
        names = [n for n in names if not SaveFolder(self._storage, self._path(n)).is_link()]
        saves = list(filter(None, map(self._trainers_save, names)))
        # Other programs' models end in .ckpt too, and the newest of those is nothing special.
        if saves or any(map(_TRAINERS_FILE.fullmatch, names)):
            files = (name for name in names if self._storage.is_file(self._path(name)))
            saves += (Save(name, path=self._path(name)) for name in files)
        timed = []
        for save in saves:
            with contextlib.suppress(FileNotFoundError):  # A trainer may have deleted it since.
                timed.append(save._replace(time=self._time_of(save)))
        return sorted(timed, key=lambda save: (save.time, natural(save.name)), reverse=True)

    def _time_of(self, save: Save) -> float:
        if save.state is not State.COMMITTED:
            return 0.0
        is_file = save.path == self._path(save.name)
        return self._storage.modified(save.path + ("" if is_file else INDEX_SUFFIX))

    def _trainers_save(self, name: str) -> Save | None:
        folder = SaveFolder(self._storage, self._path(name))
        if folder.is_incremental():
            return Save(name, path=self._path(name, TRAINERS_PREFIX))
        if folder.is_unfinished():
            return Save(name, path=self._path(name), state=State.UNFINISHED)
        return None


def committed(saves: Iterable[Save]) -> Iterator[Save]:
    return (save for save in saves if save.state is State.COMMITTED)
