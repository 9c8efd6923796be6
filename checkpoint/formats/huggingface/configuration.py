"""The small files of a model's folder: from beside the source, and from saved configurations."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from checkpoint.errors import UnsavableError, storage_errors
from checkpoint.formats.format import Contents, library
from checkpoint.formats.huggingface.note import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from checkpoint.formats.source import Source
from checkpoint.storage import pathnames
from checkpoint.values import document
from checkpoint.values.config_types import Atom
from checkpoint.values.decoder import Types

WEIGHTS_FIELD = "transformers_weights"  # A configuration may name the file of its weights.
MAX_SIZE = 1 << 30
# A file of one of these names is Hugging Face's if it has one of these fields.
_MARKS = {CONFIG: {"model_type", "architectures", "_class_name"}, ADAPTER_CONFIG: {"peft_type"}}
_COMPANIONS = (
    *(CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG, "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tekken.json"),
    *("sentencepiece.model", "source.spm", "target.spm", "target_vocab.json", "normalizer.json"),
    *("bpe.codes", "chat_template.jinja", "chat_template.json", "preprocessor_config.json"),
    *("processor_config.json", "video_preprocessor_config.json"),
)
_OF_OWN_CODE = re.compile(r".+\.(py|tiktoken)")
_TEMPLATES = "additional_chat_templates"

Files = dict[str, bytes]


def fields_of(text: bytes | None) -> dict[str, Any]:
    try:
        fields = json.loads(text or b"{}")
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def text_of(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, indent=2, sort_keys=True).encode() + b"\n"


def is_of_a_model(name: str, text: bytes | None) -> bool:
    """Tell whether a configuration file is a model's. Many programs have a config.json."""
    return bool(_MARKS[name] & fields_of(text).keys())


def beside(source: Source) -> Files:
    """Return the files beside a source, if they are seen to be a model's."""
    storage, folder = source.storage, pathnames.dirname(source.path)

    def read(names: Collection[str]) -> Files:
        paths = {name: pathnames.join(folder, name) for name in names}
        return {n: storage.read_bytes(p, MAX_SIZE) for n, p in paths.items() if storage.is_file(p)}

    with storage_errors(f"read the files beside {source.path}"):
        marked = {n: text for n, text in read(_MARKS).items() if is_of_a_model(n, text)}
        if not (marked or storage.is_file(pathnames.join(folder, "tokenizer_config.json"))):
            return {}
        names = storage.names_in(folder) if storage.lists_folders else _COMPANIONS
        files = read([n for n in names if n in _COMPANIONS and n not in _MARKS]) | marked
        if any("auto_map" in fields_of(files[n]) for n in files if n.endswith("config.json")):
            files |= read(list(filter(_OF_OWN_CODE.fullmatch, names)))
        if _TEMPLATES in names:
            templates = storage.names_in(pathnames.join(folder, _TEMPLATES))
            files |= read([f"{_TEMPLATES}/{name}" for name in templates])
        return files


class _Record(dict[Any, Any]):
    name = ""


class _AsJson(Types):
    def atom(self, atom: Atom, data: Any, like: Any) -> Any:
        return data

    def record(self, name: str, fields: dict[Any, Any]) -> Any:
        record = _Record(fields)
        record.name = name.rpartition(".")[2]
        return record


def saved(contents: Contents) -> Files:
    """Return the configurations that were saved beside the model, as objects or as dicts."""
    found: dict[str, set[bytes]] = {}
    for value in _top_data(contents):
        name = getattr(value, "name", "")
        if "peft_type" in value:
            fields = {k: v for k, v in value.items() if k != "runtime_config" and str(k)[:1] != "_"}
            file, fields = ADAPTER_CONFIG, fields | {"inference_mode": True}
        elif "model_type" in value and not name:
            file, fields = CONFIG, value
        elif name.endswith("Config") and "transformers_version" in value:
            file = GENERATION_CONFIG if name == "GenerationConfig" else CONFIG
            fields = _with_model_types(value, contents.original.path)
        else:
            continue
        try:
            found.setdefault(file, set()).add(
                text_of(json.loads(json.dumps(fields, default=sorted)))
            )
        except TypeError as error:
            raise UnsavableError(f"{contents.original.path}: {file} is no JSON: {error}") from None
    for file in (file for file, texts in found.items() if len(texts) > 1):
        raise UnsavableError(
            f"{contents.original.path}: expected one configuration for {file}, found several; "
            "save the model itself, which notes its own"
        )
    return {file: texts.pop() for file, texts in found.items()}


def _top_data(contents: Contents) -> Iterator[dict[Any, Any]]:
    graph = contents.original_graph
    for node in graph.children[graph.root].values():
        # A configuration has no tensors, and other data may have large ones.
        is_document = list(graph.attributes.get(node, ())) == [document.ATTRIBUTE]
        marks = {"model_type", "peft_type", "transformers_version"} & graph.children[node].keys()
        may_be_one = is_document or (marks and graph.is_data(node))
        if may_be_one and isinstance(value := contents.data_of(node, _AsJson()), dict):
            yield value


def _with_model_types(value: Any, path: str) -> Any:
    """The type of the model is an attribute of the configuration's class, so it was not saved."""
    if not isinstance(value, dict):
        return value
    fields = {key: _with_model_types(each, path) for key, each in value.items()}
    if isinstance(value, _Record) and value.name != "GenerationConfig":
        cls = getattr(library("transformers", "transformers", path), value.name, None)
        if model_type := getattr(cls, "model_type", None):
            return {"model_type": model_type} | fields
    return fields


def finished(text: bytes, gone: Collection[str] = (), dtype: str | None = None) -> bytes:
    """Return config.json for the new weights. Those of the types that are `gone` have `dtype`."""

    def cast(fields: dict[str, Any]) -> dict[str, Any]:
        inner = {key: cast(each) for key, each in fields.items() if isinstance(each, dict)}
        stale = (key for key in ("dtype", "torch_dtype") if str(fields.get(key)) in gone)
        return fields | inner | dict.fromkeys(stale, dtype)

    old = fields_of(text)
    new = {key: each for key, each in cast(old).items() if key != WEIGHTS_FIELD}
    return text if new == old else text_of(new)
