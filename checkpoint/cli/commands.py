"""The commands and their arguments. Exit status: 0 fine, 1 differences or damage, 2 errors."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import attrs
import click

import checkpoint
from checkpoint.catalog.catalog import Catalog
from checkpoint.cli import findings, graph_export, listing, run_commands, tensor_view
from checkpoint.cli import tree as trees
from checkpoint.cli.arguments import (
    check_free,
    edit_options,
    examples,
    force_flag,
    format_option,
    json_flag,
    path_argument,
    rank_option,
    storage_option,
    with_progress,
    write_output,
)
from checkpoint.cli.output import echo, echo_json, set_up_streams
from checkpoint.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
)
from checkpoint.opening.opener import open_source
from checkpoint.options import CheckpointOptions
from checkpoint.storage import path_text
from checkpoint.tools import verification


@click.group(
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        "ls run/", "tree saved_model/ --depth 2", "convert run/ model.safetensors --weights-only"
    ),
)
@click.version_option(package_name="trackable-checkpoint", prog_name="ckpt")
@storage_option
def ckpt() -> None:
    """Look inside, check, compare and convert checkpoints.

    A PATH is a checkpoint prefix or any of its files, a run or model folder, or a file or folder of
    torch, Lightning, DeepSpeed, safetensors, Keras, Orbax, Flax, Equinox, Stable-Baselines3, NeMo
    or numpy. No code in it is run.

    The exit status is 0 if all is fine, 1 for differences or damage, and 2 otherwise.
    """


@ckpt.command(epilog=examples("ls run/", "ls model.ckpt-1000 '*/kernel'"))
@path_argument
@click.argument("pattern", required=False)
@json_flag
@rank_option
@storage_option
@click.pass_obj
def ls(options: CheckpointOptions, path: str, pattern: str | None, as_json: bool) -> None:
    """List tensors, and the saves of a run folder.

    PATTERN is part of a key, or a whole key with * and ? in it.
    """
    with open_source(path, options) as source:
        found = listing.list_checkpoint(source, path, pattern, options)
    echo_json(found) if as_json else echo(listing.lines(found))


@ckpt.command(epilog=examples("tree run/", "tree saved_model/ --depth 2"))
@path_argument
@click.option("--depth", type=click.IntRange(0), help="How many levels to show.")
@json_flag
@rank_option
@storage_option
@click.pass_obj
def tree(options: CheckpointOptions, path: str, depth: int | None, as_json: bool) -> None:
    """Show the objects, with the size of each subtree."""
    with open_source(path, options) as source:
        catalog = Catalog(source)
        echo_json(trees.report(catalog, depth)) if as_json else echo(trees.lines(catalog, depth))


@ckpt.command(
    epilog=examples("show run/ model/dense/kernel", "show run/ model/dense/kernel --slice 0:4,2")
)
@path_argument
@click.argument("key")
@click.option("--slice", "index", help="A numpy index, such as 0:4,2.")
@json_flag
@rank_option
@storage_option
@click.pass_obj
def show(options: CheckpointOptions, path: str, key: str, index: str | None, as_json: bool) -> None:
    """Show a tensor's values and statistics, or a plain value.

    KEY is a key or an object path. JSON has the values of up to 10,000 elements.
    """
    with open_source(path, options) as source:
        view = tensor_view.view_value(source, key, index, as_json)
    echo_json(tensor_view.as_json(view)) if as_json else echo(tensor_view.lines(view))


@ckpt.command(
    epilog=examples("graph run/ -o graph.html", "graph run/ --format dot | dot -Tsvg > graph.svg")
)
@path_argument
@click.option(
    "--format",
    type=click.Choice(["text", "json", "dot", "html"]),
    help="By default, from the output's name.",
)
@click.option("-o", "--output", type=path_text, metavar="FILE", help="The file to write.")
@json_flag
@force_flag
@storage_option
@click.pass_obj
def graph(
    options: CheckpointOptions,
    path: str,
    format: str | None,
    output: str | None,
    as_json: bool,
    force: bool,
) -> None:
    """Export the object graph, or make a page to browse it."""
    by_suffix = {".json": "json", ".dot": "dot", ".gv": "dot", ".html": "html", ".htm": "html"}
    format = (
        "json"
        if as_json
        else format or by_suffix.get(os.path.splitext(output or "")[1].lower(), "text")
    )
    with open_source(path, options) as source:
        text = graph_export.export(Catalog(source), format)
    if output is None:
        return click.echo(text.encode(), nl=False)
    check_free(output, force, options)
    write_output(output, text, options)


@ckpt.command(epilog=examples("verify run/ckpt-7", "verify run/ckpt-7 --salvage rescued/ckpt"))
@path_argument
@click.option(
    "--salvage", type=path_text, metavar="PREFIX", help="Write what is whole to a new checkpoint."
)
@json_flag
@force_flag
@storage_option
@click.pass_obj
def verify(
    options: CheckpointOptions, path: str, salvage: str | None, as_json: bool, force: bool
) -> None:
    """Check every checksum, and list all damage."""
    if salvage is not None:
        check_free(salvage, force, options)
    verdict = findings.Verdict(path)
    try:
        with open_source(path, options) as source, with_progress(options, "Verifying") as options:
            verdict = findings.Verdict(source.path, len(source.tensors), source.has_checksums)
            damage = verification.find_damage(source, options)
            verdict = verdict._replace(damage=damage, unreadable=verification.unreadable_in(source))
            if salvage is not None:
                count = verification.salvage(source, damage, salvage, options)
                verdict = verdict._replace(salvaged=count)
    except CorruptCheckpointError as error:
        verdict = verdict._replace(damage=[verification.Damage("(index)", str(error))])
    echo_json(verdict) if as_json else echo(findings.verdict_lines(verdict, salvage))
    sys.exit(1 if verdict.damage else 0)


@ckpt.command(
    epilog=examples("diff run/ckpt-1 run/ckpt-2", "diff run/ model.safetensors --include model")
)
@click.argument("a")
@click.argument("b")
@edit_options
@json_flag
@rank_option
@storage_option
@click.pass_obj
def diff(options: CheckpointOptions, /, a: str, b: str, as_json: bool, **edits: Any) -> None:
    """Compare two checkpoints, tensor by tensor. Renames apply to A."""
    with with_progress(options, "Comparing") as options:
        found = checkpoint.diff(a, b, options, **edits)
    if as_json:
        echo_json({"differences": found})
    else:
        echo(findings.difference_lines(found))
    sys.exit(1 if found else 0)


@ckpt.command(
    epilog=examples(
        "convert run/ model.safetensors --weights-only --dtype bfloat16",
        "convert run/ new/ckpt --rename model=net --exclude opt",
        "convert model.safetensors bert.ckpt --recipe to_tf1.toml --dry-run",
    )
)
@click.argument("src")
@click.argument("dst", type=path_text)
@format_option
@click.option("--weights-only", is_flag=True, help="Drop optimizers, counters and plain data.")
@edit_options
@click.option("--dtype", help="Cast float arrays, but not scalars, to this type.")
@click.option("--recipe", metavar="FILE", help="A TOML recipe, applied first.")
@click.option(
    "--max-shard-size", type=click.IntRange(1), metavar="BYTES", help="Limit each data file."
)
@click.option("--dry-run", is_flag=True, help="List what would be written.")
@json_flag
@force_flag
@rank_option
@storage_option
@click.pass_obj
def convert(
    options: CheckpointOptions,
    /,
    src: str,
    dst: str,
    max_shard_size: int | None,
    as_json: bool,
    force: bool,
    **how: Any,
) -> None:
    """Write a checkpoint again, changed or in another format.

    DST is a checkpoint prefix, or ends in .safetensors, .safetensors.index.json, .pt or .npz. With
    --format huggingface it is a folder.
    """
    check_free(dst, force or how["dry_run"], options, how["format"])
    with with_progress(
        attrs.evolve(options, max_shard_size=max_shard_size), "Converting"
    ) as options:
        written = checkpoint.convert(src, dst, options=options, **how)
    findings.echo_written(dst, written, how["dry_run"], as_json)


@ckpt.command(
    epilog=examples(
        "average run/ckpt-8 run/ckpt-9 -o mean/ckpt", "average a b --weight 3 --weight 1 -o c"
    )
)
@click.argument("src", nargs=-1, required=True)
@click.option("-o", "--output", type=path_text, required=True, metavar="DST")
@click.option("--weight", multiple=True, type=float, help="One for each SRC.")
@format_option
@json_flag
@force_flag
@rank_option
@storage_option
@click.pass_obj
def average(
    options: CheckpointOptions,
    src: Sequence[str],
    output: str,
    weight: Sequence[float],
    format: str | None,
    as_json: bool,
    force: bool,
) -> None:
    """Average checkpoints. Counters come from the newest."""
    check_free(output, force, options, format)
    with with_progress(options, "Averaging") as options:
        written = checkpoint.average(src, output, weight or None, format, options)
    findings.echo_written(output, written, False, as_json)


ckpt.add_command(run_commands.history)
ckpt.add_command(run_commands.prune)


def main(arguments: Sequence[str] | None = None) -> None:
    def complain(kind: str, message: object) -> None:
        click.echo(f"ckpt: {kind}: {CheckpointError(message)}", err=True)

    set_up_streams()
    status = 0
    with warnings.catch_warnings():
        warnings.simplefilter("default", CheckpointWarning)
        warnings.showwarning = lambda message, *_: complain("warning", message)
        try:
            with ckpt.make_context(
                "ckpt", list(sys.argv[1:] if arguments is None else arguments)
            ) as context:
                ckpt.invoke(context)
        except click.exceptions.Exit as done:
            status = done.exit_code
        except click.ClickException as error:
            error.show()
            status = 2
        except BrokenPipeError:
            # The interpreter flushes stdout at exit, which would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (Exception, KeyboardInterrupt) as error:
            complain("error", error if isinstance(error, CheckpointError) else repr(error))
            status = 1 if isinstance(error, CorruptCheckpointError) else 2
    sys.exit(status)
