"""`CheckpointOptions`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from checkpoint.errors import UsageError, positive


def _shard_size(value: int | None) -> int | None:
    return None if value is None else positive("max_shard_size", value)


def _thread_count(value: int | None) -> int | None:
    return None if value is None else positive("threads", value)


def _rank(value: int | None) -> int | None:
    if value is not None and not (hasattr(value, "__index__") and value >= 0):
        raise UsageError(f"saved_rank: expected None or an integer from 0, found {value!r}")
    return None if value is None else int(value)


def _argument_count(callback: Callable[..., object]) -> int | None:
    """Return 1 if a write callback can take the prefix, and else 0 if it can do without."""
    try:
        signature = inspect.signature(callback)
    except ValueError:  # Some built-in functions do not say.
        return 1
    for count in 1, 0:
        with contextlib.suppress(TypeError):
            signature.bind(*[""] * count)
            return count
    return None


def _reusable(
    given: Sequence[Callable[..., object]] | None,
) -> Sequence[Callable[..., object]] | None:
    """The check would use a generator up, and every save needs the items again."""
    return list(given) if isinstance(given, Iterator) else given


def _check_callbacks(_: object, __: object, callbacks: Sequence[Any] | None) -> None:
    for callback in callbacks or ():
        if not callable(callback) or _argument_count(callback) is None:
            raise UsageError(
                "experimental_write_callbacks: expected functions that take the prefix or "
                f"nothing, found {callback!r}"
            )


def _check_sharding(_: object, __: object, callback: Any) -> None:
    if callback is not None and not callable(callback):
        raise UsageError(
            f"experimental_sharding_callback: expected a ShardingCallback, found {callback!r}"
        )


def _check_progress(_: object, __: object, progress: Any) -> None:
    if progress and not callable(progress):
        raise UsageError(
            "progress: expected a function that takes the bytes done and the total, such as "
            f'lambda done, total: print(f"{{done / total:.0%}}"), found {progress!r}'
        )


@attrs.define(unsafe_hash=True)
class CheckpointOptions:
    """How a save or a restore runs. docs/api.md describes each field."""

    # These are TensorFlow's, in its order.
    experimental_io_device: str | None = None
    _experimental_enable_async_checkpoint: bool = attrs.field(default=False, repr=False)
    experimental_write_callbacks: Sequence[Callable[..., object]] | None = attrs.field(
        default=None, converter=_reusable, validator=_check_callbacks, hash=False
    )
    enable_async: bool = False
    experimental_skip_slot_variables: bool = False
    experimental_sharding_callback: Any = attrs.field(default=None, validator=_check_sharding)

    durable: bool = attrs.field(default=True, kw_only=True)
    incremental: bool = attrs.field(default=False, kw_only=True)
    trainable_only: bool = attrs.field(default=False, kw_only=True)
    verify_first: bool = attrs.field(default=True, kw_only=True)
    max_shard_size: int | None = attrs.field(default=None, kw_only=True, converter=_shard_size)
    threads: int | None = attrs.field(default=None, kw_only=True, converter=_thread_count)
    progress: Callable[[int, int], object] | None = attrs.field(
        default=None, kw_only=True, validator=_check_progress
    )
    process_group: Any = attrs.field(default=None, kw_only=True)
    saved_rank: int | None = attrs.field(default=None, kw_only=True, converter=_rank)
    # These may hold credentials, so they are left out of the repr.
    storage_options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, repr=False)

    def __attrs_post_init__(self) -> None:
        if self._experimental_enable_async_checkpoint:
            self.enable_async, self._experimental_enable_async_checkpoint = True, False

    @property
    def experimental_enable_async_checkpoint(self) -> bool:
        """TensorFlow's former name for `enable_async`."""
        return self.enable_async

    @experimental_enable_async_checkpoint.setter
    def experimental_enable_async_checkpoint(self, value: bool) -> None:
        self.enable_async = value


def run_write_callbacks(options: CheckpointOptions, prefix: str) -> None:
    for callback in options.experimental_write_callbacks or ():
        callback(*[prefix] * (_argument_count(callback) or 0))


def sharding_option(options: CheckpointOptions) -> str | None:
    """Return the name of the option that asks for several data files, if one does."""
    if options.experimental_sharding_callback is not None:
        return "experimental_sharding_callback"
    return "max_shard_size" if options.max_shard_size else None


DEFAULTS = CheckpointOptions()


def refuse_async(options: CheckpointOptions) -> None:
    if options.enable_async:
        raise UsageError(
            "enable_async needs a Checkpoint or `save`, which hold a snapshot and have sync()"
        )


def refuse_trainable_only(options: CheckpointOptions) -> None:
    if options.trainable_only:
        raise UsageError(
            "trainable_only needs a Checkpoint of the live model. A state dict does not say which "
            "parameters are frozen; incremental=True saves them only once"
        )
