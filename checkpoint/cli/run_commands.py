"""The commands that take the folder of a run."""

from __future__ import annotations

from typing import Any

import click

from checkpoint.cli.arguments import (
    check_free,
    examples,
    force_flag,
    json_flag,
    storage_option,
    with_progress,
    write_output,
)
from checkpoint.cli.history import history_lines, pruning_lines
from checkpoint.cli.output import counted, echo, echo_json
from checkpoint.errors import UsageError, warn
from checkpoint.options import CheckpointOptions
from checkpoint.runs import pruning
from checkpoint.runs.history import history_in
from checkpoint.storage import path_text
from checkpoint.support.phrases import bullets, printable

run_argument = click.argument("run", type=path_text)
_NORMS = 50


@click.command(epilog=examples("history run/", "history run/ -o history.html"))
@run_argument
@click.option("-o", "--output", type=path_text, metavar="FILE", help="Write a page of plots.")
@click.option(
    "--norms",
    type=click.IntRange(0),
    metavar="N",
    help=f"Read N saves for the page's norms: {_NORMS} by default, 0 for none.",
)
@json_flag
@force_flag
@storage_option
@click.pass_obj
def history(
    options: CheckpointOptions,
    run: str,
    output: str | None,
    norms: int | None,
    as_json: bool,
    force: bool,
) -> None:
    """List a run's saves and why each is kept, or plot them.

    The page has the metric, the numbers in the notes, and each layer's norm. Only the norms need
    tensors to be read: those of N evenly spread saves, and of the saves around a turn to NaN.
    """
    if output is not None:
        check_free(output, force, options)
    elif norms is not None:
        raise UsageError("--norms is for the page; give -o FILE as well")
    saves = history_in(run, options)
    records = [record for _, record in saves]
    if output is not None:
        from checkpoint.cli import history_page  # The other commands start faster without these.
        from checkpoint.tools.norms import norms_over

        with with_progress(options, "Reading norms") as reporting:
            found = norms_over(saves, _NORMS if norms is None else norms, reporting)
        write_output(output, history_page.render(records, run, found), options)
        if found.unreadable:
            heading = f"the page has no norms for {counted(len(found.unreadable), 'save')}:"
            warn(bullets(heading, list(found.unreadable.values())))
    if as_json:
        echo_json({"saves": records})
    elif output is None:
        echo(history_lines(records, run))
    else:
        echo([printable(f"Wrote {counted(len(records), 'save')} to {output}")])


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
