"""The commands that take the folder of a run."""

from __future__ import annotations

from typing import Any

import click

from checkpoint.cli.arguments import examples, json_flag, storage_option
from checkpoint.cli.history import history_lines, pruning_lines
from checkpoint.cli.output import echo, echo_json
from checkpoint.options import CheckpointOptions
from checkpoint.runs import pruning
from checkpoint.runs.history import history_in
from checkpoint.storage import path_text

run_argument = click.argument("run", type=path_text)


@click.command(epilog=examples("history run/", "history run/ -o history.html"))
@run_argument
@json_flag
@storage_option
@click.pass_obj
def history(options: CheckpointOptions, run: str, as_json: bool) -> None:
    """List a run's saves, and why each is kept."""
    records = [record for _, record in history_in(run, options)]
    echo_json({"saves": records}) if as_json else echo(history_lines(records, run))


@click.command(
    epilog=examples("prune run/ --keep 3 --dry-run", "prune run/ --keep 1 --keep-every 1000")
)
@run_argument
@click.option("--keep", "max_to_keep", type=click.IntRange(1), metavar="N", help="Keep the last N.")
@click.option("--keep-best", type=click.IntRange(0), metavar="N", help="Keep the N best as well.")
@click.option("--best-mode", type=click.Choice(["min", "max"]), help="Which metric is the best.")
@click.option("--keep-every", type=click.IntRange(1), metavar="N", help="Keep multiples of N too.")
@click.option("--dry-run", is_flag=True, help="List what would be deleted.")
@json_flag
@storage_option
@click.pass_obj
def prune(
    options: CheckpointOptions,
    /,
    run: str,
    keep_every: int | None,
    dry_run: bool,
    as_json: bool,
    **rules: Any,
) -> None:
    """Delete the saves that a manager with these rules would.

    What is not given is as the run's last manager had it. The last finite save, those kept for good
    and those that wait for a mirror stay. The run may be going on.
    """
    given = {name: value for name, value in rules.items() if value is not None}
    records = pruning.prune(run, given, keep_every, dry_run, options)
    if as_json:
        gone, kept = [r.path for r in records if not r.kept], [r for r in records if r.kept]
        echo_json({"dry_run": dry_run, "deleted": gone, "kept": kept})
    else:
        echo(pruning_lines(records, run, dry_run))
