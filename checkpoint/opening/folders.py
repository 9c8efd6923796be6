"""Which checkpoint a folder stands for. `latest_checkpoint` and every reader choose alike."""

from __future__ import annotations

import collections

from checkpoint.errors import CheckpointNotFoundError, warn
from checkpoint.formats import registry
from checkpoint.formats.bundle.index import INDEX_SUFFIX, SAVED_MODEL_PREFIX, STATE_FILE
from checkpoint.formats.common import weight_map
from checkpoint.formats.common.model_shards import whole_of
from checkpoint.runs.listing import Listing, committed
from checkpoint.runs.records import Records
from checkpoint.runs.saves import State
from checkpoint.storage import Storage, pathnames
from checkpoint.support.phrases import some_of

_CONFIGURATION = "config.json"


def checkpoint_in(storage: Storage, folder: str) -> str:
    """Return the newest save in a folder or, if it has none, the one checkpoint that it holds."""
    listing = Listing(storage, folder)
    if found := latest_in(storage, folder, listing=listing) or _as_a_whole(
        storage, folder, listing
    ):
        return found
    storage.confirm_absence(folder)
    names = sorted(listing.names)
    if len(files := _variants(names) or _files_by_suffix(names)) == 1:
        return whole_of(storage, pathnames.join(folder, files[0]))
    holds = f"it holds {some_of(names)}" if names else "it is empty"
    several = "; name the file to read" if files else ""
    raise CheckpointNotFoundError(f"no checkpoint in the folder {folder or '.'}: {holds}{several}")


def latest_in(
    storage: Storage, folder: str, state_name: str = STATE_FILE, listing: Listing | None = None
) -> str | None:
    """Return the newest save of the run in a folder, or None if the folder holds no run."""
    listing = listing or Listing(storage, folder)
    records = Records(storage, folder, state_name=state_name)
    if state_name != STATE_FILE and not (records.listed or records.state_damage):
        return None
    newest = next(listing.prefixes(records), None)
    if newest and newest.state is State.MISSING:  # A manager may have just moved on.
        records = Records(storage, folder, state_name=state_name)
        newest = next(listing.prefixes(records), None)
    problem = records.state_damage and str(records.state_damage)
    if problem and registry.is_marked(storage, folder):  # Another format has a file of that name.
        problem = None
    if newest and newest.state is State.MISSING:
        problem = f"{records.path(state_name)} names {newest.name!r}, which is not in the folder"
        newest = next(committed(listing.prefixes(records)), None)
    found = newest and newest.path
    for save in () if found else listing.folders():
        if save.state is State.MISSING:
            problem = problem or f"{save.path} is a link that leads nowhere"
        elif save.state is State.COMMITTED:
            # A trainer exports its final model beside its saves, and the folder stands for that.
            found = _as_a_whole(storage, folder, listing) or save.path
            break
    if problem:
        warn(f"{problem}; " + (f"using {found}" if found else "the folder has no other save"))
    return found or None


def _as_a_whole(storage: Storage, folder: str, listing: Listing) -> str | None:
    """Return the checkpoint that the folder itself is, as a SavedModel or a model's folder is."""
    variables = pathnames.join(folder, *SAVED_MODEL_PREFIX)
    if storage.is_file(variables + INDEX_SUFFIX):
        return variables
    if registry.is_marked(storage, folder):
        return folder.removesuffix("/.") or "."
    if usual := registry.usual_name_among(listing.names):
        return pathnames.join(folder, usual)
    return registry.checkpoint_among(storage, folder.removesuffix("/.") or ".", listing.names)


def _variants(names: list[str]) -> list[str]:
    """Return the weights of each variant in a model's folder, such as model.fp16.safetensors."""
    by_variant: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in names if _CONFIGURATION in names else ():
        if len(steps := name.rsplit(".", 2)) == 3 and "-of-" not in steps[1]:  # That is a shard.
            by_variant[steps[1]][f"{steps[0]}.{steps[2]}"] = name
    usual = ((each, registry.usual_name_among(each)) for each in by_variant.values())
    return [of_variant[name] for of_variant, name in usual if name]


def _files_by_suffix(names: list[str]) -> list[str]:
    formats, files = list(registry.formats()), []
    for each in formats:
        by_suffix = ([n for n in names if n.lower().endswith(end)] for end in each.suffixes)
        files += next(filter(None, by_suffix), [])
    endings = tuple(end for each in formats for end in each.usual_suffixes)
    files = files or [name for name in names if name.lower().endswith(endings)]
    # A list of shards stands for the shards beside it. If the same model is there as one file
    # too, nothing says which of the two is stale.
    indexes = [name for name in files if name.lower().endswith(".json")]
    singles = (name[: -len(weight_map.INDEX_SUFFIX)] for name in indexes)
    return [*indexes, *(name for name in singles if name in names)] or files
