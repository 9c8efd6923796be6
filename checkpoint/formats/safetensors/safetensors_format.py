"""The row of safetensors in the registry."""

from __future__ import annotations

import re

from checkpoint.formats.common import diagnosis
from checkpoint.formats.common.weight_map import INDEX_SUFFIX, is_index
from checkpoint.formats.format import Candidate, Format, Graph, Writer
from checkpoint.formats.safetensors import writer
from checkpoint.formats.safetensors.element_types import PACKED_CODES
from checkpoint.formats.safetensors.reader import Safetensors

_OTHER_INDEX = re.compile(r"\.(index|bin\.index\.[^.]+)\.json$", re.IGNORECASE)


def _recognizes(candidate: Candidate) -> bool:
    # The usual index is known by its suffix, unless it turns out to list torch's files.
    is_of_variant = is_index(candidate.path) and not _OTHER_INDEX.search(candidate.path)
    return is_of_variant or diagnosis.is_safetensors(candidate.head)


FORMAT = Format(
    _recognizes,
    lambda candidate: Safetensors(candidate.storage, candidate.path),
    suffixes=(INDEX_SUFFIX, ".safetensors"),
    # transformers looks for the single file first, and diffusers for the index.
    usual_names=(
        *("model.safetensors", "model.safetensors" + INDEX_SUFFIX),
        "diffusion_pytorch_model.safetensors" + INDEX_SUFFIX,
        "diffusion_pytorch_model.safetensors",
        *("adapter_model.safetensors", "adapter_model.safetensors" + INDEX_SUFFIX),
    ),
    writers=(
        Writer(
            "safetensors",
            writer.check,
            writer.write,
            separator=".",
            graph=Graph.IF_THERE_IS_ONE,
            holds_metadata=True,
            bit_types=PACKED_CODES,
        ),
    ),
)
