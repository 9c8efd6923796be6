"""The arguments and checks that several commands share."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import click

from checkpoint.cli.output import progress_bar
from checkpoint.errors import UsageError, storage_errors
from checkpoint.formats import registry
from checkpoint.formats.bundle.commit import committing_file
from checkpoint.formats.bundle.index import INDEX_SUFFIX
from checkpoint.options import CheckpointOptions
from checkpoint.storage import path_text, storage_for

path_argument = click.argument("path", type=path_text)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
force_flag = click.option("--force", is_flag=True, help="Replace an output that exists.")
format_option = click.option(
    "--format",
    type=click.Choice(list(registry.writers())),
    help="By default, from the output's name.",
)


def _add_storage_options(context: click.Context, _: object, given: Sequence[str]) -> None:
    settings = dict(context.obj.storage_options) if context.obj else {}
    for name, equals, value in (option.partition("=") for option in given):
        if not equals:
            # The message leaves out what was given, because that may be a secret.
            raise click.BadParameter("expected NAME=VALUE")
        settings[name] = value
        if value.lower() in ("true", "false"):
            settings[name] = value.lower() == "true"
        elif value.startswith("{"):
            with contextlib.suppress(ValueError):
                settings[name] = json.loads(value)
    context.obj = attrs.evolve(context.obj or CheckpointOptions(), storage_options=settings)


storage_option = click.option(
    "--storage-option",
    multiple=True,
    metavar="NAME=VALUE",
    expose_value=False,
    callback=_add_storage_options,
    help="For fsspec; a VALUE may be true, false or a JSON object. Repeatable.",
)


def _pick_rank(context: click.Context, _: object, rank: int | None) -> None:
    context.obj = attrs.evolve(context.obj, saved_rank=rank)


rank_option = click.option(
    "--rank",
    type=click.IntRange(0),
    expose_value=False,
    callback=_pick_rank,
    help="Take this rank's values where the ranks of the save had different ones.",
)


def _rules(_: object, __: object, given: Sequence[str]) -> dict[str, str]:
    if bad := [rule for rule in given if "=" not in rule]:
        raise UsageError(f"--rename: expected OLD=NEW, found {bad[0]!r}")
    return dict(rule.split("=", 1) for rule in given)


def _or_none(_: object, __: object, given: Sequence[str]) -> Sequence[str] | None:
    return given or None


def edit_options(command: Any) -> Any:
    for name, metavar, text, callback in (
        ("--exclude", "PATTERN", "Leave this out.", _or_none),
        ("--include", "PATTERN", "Keep only this.", _or_none),
        ("--rename", "OLD=NEW", "Move a subtree.", _rules),
    ):
        command = click.option(
            name, multiple=True, metavar=metavar, callback=callback, help=f"{text} Repeatable."
        )(command)
    return command


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  ckpt {line}" for line in lines)


def check_free(
    path: str, force: bool, options: CheckpointOptions, format: str | None = None
) -> None:
    storage = storage_for(path, options)
    with storage_errors(f"write {path}"):
        if format and registry.writers()[format][1].arrange:
            if not force and storage.is_folder(path) and storage.names_in(path):
                raise UsageError(f"{path} is not empty; pass --force to replace any model in it")
            return
        if storage.is_folder(path):
            raise UsageError(f"{path} is a folder; name a prefix or a file in it")
        if not force and (storage.is_file(path) or storage.is_file(path + INDEX_SUFFIX)):
            raise UsageError(f"{path} exists; pass --force to replace it")


@contextlib.contextmanager
def with_progress(options: CheckpointOptions, label: str) -> Iterator[CheckpointOptions]:
    with progress_bar(label) as report:
        yield attrs.evolve(options, progress=report)


def write_output(path: str, text: str, options: CheckpointOptions) -> None:
    with committing_file(storage_for(path, options), path) as file:
        file.write(0, text.encode())
