"""What `verify`, `diff`, `convert` and `average` print."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from checkpoint.cli.output import columns, counted, echo, echo_json, styled
from checkpoint.saving.export import Written
from checkpoint.storage import pathnames
from checkpoint.support.phrases import printable
from checkpoint.tools.comparison import Difference
from checkpoint.tools.verification import Damage


class Verdict(NamedTuple):
    """What `verify` found. The fields are those of its JSON."""

    path: str
    tensors: int = 0
    checksums: bool = True
    salvaged: int | None = None
    damage: Sequence[Damage] = ()
    unreadable: Sequence[Damage] = ()


def verdict_lines(verdict: Verdict, salvage: str | None) -> Iterator[str]:
    folder = pathnames.join(pathnames.dirname(verdict.path), "")
    for key, cause in verdict.damage:
        yield styled(key, fg="red")
        yield "  " + printable(cause.removeprefix(folder))
    for key, cause in verdict.unreadable:
        yield styled(key, fg="yellow")
        yield "  not checked: " + printable(cause)
    total = counted(verdict.tensors, "tensor")
    if verdict.damage:
        state = f"{len(verdict.damage):,} of {total} damaged" if verdict.tensors else "unreadable"
    else:
        caveat = "" if verdict.checksums else " (this format has no checksums)"
        unchecked = f", {len(verdict.unreadable):,} not checked" if verdict.unreadable else ""
        state = f"whole, {total}{unchecked}{caveat}"
    yield styled(f"{verdict.path}: {state}", bold=True)
    if verdict.salvaged:
        yield printable(f"Wrote {counted(verdict.salvaged, 'tensor')} to {salvage}")


def difference_lines(found: Sequence[Difference]) -> Iterator[str]:
    rows = [[each.path, _difference_text(each)] for each in found]
    if all(len(path) < 40 for path, _ in rows):
        yield from columns(rows)
    else:
        yield from (printable(line) for path, text in rows for line in (path, "  " + text))
    yield styled(counted(len(found), "difference") if found else "No differences", bold=True)


def _difference_text(difference: Difference) -> str:
    if difference.kind.startswith("only"):
        return (
            f"only in {'A' if difference.first else 'B'}: {difference.first or difference.second}"
        )
    parts = [f"{difference.first} → {difference.second}"] * (difference.kind != "values")
    parts += [f"{difference.changed:,} changed"] if difference.changed else []
    parts += [f"by up to {difference.largest:.3g}"] if difference.largest else []
    if difference.nans and any(difference.nans):
        parts.append("NaNs {:,} → {:,}".format(*difference.nans))
    return ", ".join(parts)


def echo_written(path: str, written: Written, dry_run: bool, as_json: bool) -> None:
    if as_json:
        tensors = [{"key": k, "dtype": str(f.dtype), "shape": f.dims} for k, f in written.items()]
        return echo_json({"path": path, "written": not dry_run, "tensors": tensors})
    rows = columns([[repr(fact), key] for key, fact in written.items()]) if dry_run else []
    verb = "Would write" if dry_run else "Wrote"
    echo([*rows, printable(f"{verb} {counted(len(written), 'tensor')} to {path}")])
