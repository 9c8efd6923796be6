"""The row of Hugging Face's folders in the registry. It only writes."""

from __future__ import annotations

from checkpoint.formats.format import Candidate, Format, Writer
from checkpoint.formats.huggingface import arrangement, folder_writer
from checkpoint.formats.safetensors.element_types import PACKED_CODES
from checkpoint.formats.source import Source


def _open(candidate: Candidate) -> Source:
    raise AssertionError(f"{candidate.path} is opened by the format of its weights")


FORMAT = Format(
    lambda candidate: False,
    _open,
    writers=(
        Writer(
            "huggingface",
            folder_writer.check,
            folder_writer.write,
            separator=".",
            holds_metadata=True,
            bit_types=PACKED_CODES,
            arrange=arrangement.arrange,
        ),
    ),
)
