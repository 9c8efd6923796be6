"""Which weights and files of a checkpoint go into a model's folder, and under which names."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Mapping
from typing import Any

from checkpoint.errors import MismatchError, OverLimit, UnsavableError, UsageError, warn
from checkpoint.formats.format import Contents, Export
from checkpoint.formats.huggingface import configuration, note
from checkpoint.formats.huggingface.configuration import Files
from checkpoint.formats.huggingface.folder_writer import ADAPTER, DIFFUSION, MODEL, Folder
from checkpoint.formats.huggingface.note import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Part
from checkpoint.graph.saved.name_count import NameCount
from checkpoint.graph.saved.saved_graph import SavedGraph
from checkpoint.storage import pathnames
from checkpoint.support.phrases import some_of
from checkpoint.tensor.tensors import Array, Lazy, layout_of, size_of

_PEFT_PREFIX = "base_model.model."
# In memory, the names of an adapter's weights have the adapter's own name in them.
_IN_MEMORY = re.compile(
    r"(.+\.lora_(?:A|B|embedding_A|embedding_B|magnitude_vector))\.(?!weight$|bias$)([^.]+)(.*)"
    r"|(.+)\.modules_to_save\.([^.]+)(.*)"
)


def arrange(export: Export, contents: Contents) -> Export:
    graph, path = contents.graph, contents.original.path
    model = _model_in(contents)
    names = _weights_under(contents, model)
    text = note.text_at(graph, model)
    # A value that is being saved has the path of its destination, and nothing beside it.
    files = {} if path == export.path else configuration.beside(contents.original)
    if not text:
        files |= configuration.saved(contents)
    parts = note.parse(text, path) if text else [_without_note(names, files, path)]
    _refuse_moved(contents, model, parts, names)
    folders = [_folder(export, contents, part, names, files) for part in parts]
    if not (written := [each for each in folders if each]):
        _refuse_frozen(graph, names, names, path)
        raise MismatchError(f"nothing of {path} is left to write")
    if lacking := [
        part.folder or "default" for part, f in zip(parts, folders, strict=True) if not f
    ]:
        warn(f"{path} has no weights of the adapter {some_of(lacking)}, so {export.path} lacks it")
    inside = set(names.values())
    outside = (n for n in graph.origins if n not in inside and _is_weight(contents, n))
    if left := [graph.path(node) for node in outside]:
        warn(f"{export.path} has only the model {graph.path(model)}, and lacks {some_of(left)}")
    every = {
        pathnames.join(each.name, key) if each.name else key: tensor
        for each in written
        for key, tensor in each.weights.tensors.items()
    }
    return export._replace(tensors=every, plan=written)


def _model_in(contents: Contents) -> int:
    """Return the outermost model with a note or, without any, what holds the weights."""
    graph, noted, inside = contents.graph, [], set[int]()
    for node in graph.origins:
        if node not in inside and note.text_at(graph, node):
            inside |= (below := graph.reach([node], {graph.root}))
            noted += [node] if any(n in graph.attributes for n in below) else []
    if len(noted) > 1:
        paths = [graph.path(node) for node in noted]
        raise UsageError(
            f"{contents.original.path}: expected one model, found {some_of(paths)}; "
            f"choose one, as with include={paths[0]!r}"
        )
    top, old = graph.children[graph.root], contents.original_graph
    if noted:
        return noted[0]
    if "trainer_state" in old.children[old.root] and graph.root == old.root and "model" in top:
        return top["model"]
    if graph.root != old.root or graph.kind_of(graph.root) != "container":
        return graph.root
    # `save` has been given the model beside other data, or a state dict itself.
    holders = [
        node
        for node in top.values()
        if "param_groups" not in graph.children[node] and node not in graph.slots
        if any(_is_weight(contents, each) for each in graph.reach([node], {graph.root}))
    ]
    return holders[0] if len(holders) == 1 and holders[0] not in graph.attributes else graph.root


def _is_weight(contents: Contents, node: int) -> bool:
    graph = contents.graph
    key = graph.tensor_key(node)
    if key is None or not (info := contents.source.info(key)).dtype.size:
        return False
    is_python_value = graph.dialect.has_forms and node not in graph.forms and not info.shape
    return not is_python_value


def _weights_under(contents: Contents, top: int) -> dict[str, int]:
    """Return every name of each weight, in the order of a state dict. Frozen ones are included."""
    graph, names = contents.graph, dict[str, int]()
    stack: list[tuple[str, int, tuple[int, ...]]] = [("", top, ())]
    count = NameCount(graph)
    while stack:
        name, node, above = stack.pop()
        if _is_weight(contents, node) or graph.is_frozen(node):
            if names.setdefault(name or "value", node) != node:
                raise UnsavableError(f"several tensors would get the name {name}")
        elif graph.tensor_key(node) is None and len(graph.attributes.get(node, ())) > 1:
            raise UnsavableError(
                f"{name}: safetensors cannot hold tensors inside plain data; exclude it"
            )
        try:
            count.add(name, graph.children[node])
        except OverLimit as error:
            raise error.unsavable("the model") from None
        edges, above = graph.own_edges(node).items(), (*above, node)
        inner = [(f"{name}.{n}" if name else n, c, above) for n, c in edges if c not in above]
        stack += reversed(inner)
    return names


def _without_note(names: Collection[str], files: Files, path: str) -> Part:
    if found := {name: match for name in names if (match := _IN_MEMORY.fullmatch(name))}:
        return _lora_from_memory(found, files, path)
    is_adapter = pathnames.basename(path).startswith(ADAPTER + ".") or (
        all(name.startswith((_PEFT_PREFIX, "prompt_embeddings")) for name in names)
        or (ADAPTER_CONFIG in files and CONFIG not in files)
    )
    return Part("adapter", tensors={name: name for name in names}) if is_adapter else Part("model")


def _lora_from_memory(found: Mapping[str, re.Match[str]], files: Files, path: str) -> Part:
    config = configuration.fields_of(files.get(ADAPTER_CONFIG))
    way_out = "restore the model and call its save_pretrained"
    if not config:
        raise UnsavableError(
            f"{path} has an adapter's weights, such as {next(iter(found))}, but not its settings. "
            f"Put its {ADAPTER_CONFIG} beside it, or {way_out}"
        )
    is_plain = config.get("peft_type") == "LORA" and config.get("bias", "none") == "none"
    adapters = {match[2] or match[5] for match in found.values()}
    if not is_plain or config.get("trainable_token_indices") or len(adapters) > 1:
        raise UnsavableError(f"{path} does not say which weights are its adapter's; {way_out}")
    tensors = {}
    for name, match in found.items():
        saved = match[1] + match[3] if match[1] else match[4] + match[6]
        saved = saved.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
        tensors[_PEFT_PREFIX + saved.removeprefix(_PEFT_PREFIX)] = name
    return Part("adapter", tensors=tensors)


def _terms_of(part: Part, names: Mapping[str, int]) -> dict[str, Any]:
    """A whole model also gets the weights that its note does not know, each under one name."""
    terms = {k: t for k, t in part.tensors.items() if all(n in names for n in note.inputs_of(t))}
    if part.kind == "model":
        used = {names[name] for term in terms.values() for name in note.inputs_of(term)}
        unwanted = {*part.ignored, *part.tied}
        kept = {node for name, node in names.items() if name not in unwanted}
        for name, node in names.items():
            is_dropped = name in unwanted and (node in kept or name in part.ignored)
            if not is_dropped and node not in used:
                used.add(node)
                terms.setdefault(name, name)
    return terms


def _refuse_moved(
    contents: Contents, model: int, parts: list[Part], names: Mapping[str, int]
) -> None:
    """An adapter has only the weights that its note names, so a renamed one would be lost."""
    terms = (term for part in parts if part.kind == "adapter" for term in part.tensors.values())
    if absent := {name for term in terms for name in note.inputs_of(term)} - names.keys():
        before = contents._replace(source=contents.original, graph=contents.original_graph)
        old, kept = _weights_under(before, model), contents.graph.origins
        if moved := sorted(name for name in absent if old.get(name) in kept):
            raise MismatchError(
                f"{contents.original.path}: expected the adapter's weights where they were saved, "
                f"found {some_of(moved)} renamed; export first, and rename in that file"
            )


def _refuse_frozen(
    graph: SavedGraph, needed: Collection[str], names: Mapping[str, int], path: str
) -> None:
    if frozen := [name for name in needed if graph.is_frozen(names[name])]:
        raise MismatchError(
            f"{path} was saved with trainable_only, so it lacks {some_of(frozen)}, which the "
            "folder needs. Restore it into the model, and save that"
        )


def _folder(
    export: Export, contents: Contents, part: Part, names: Mapping[str, int], found: Files
) -> Folder | None:
    graph, source, path = contents.graph, contents.source, contents.original.path
    terms = _terms_of(part, names)
    for key in terms.keys() & part.of_base:  # A frozen weight is in the base model.
        if graph.is_frozen(names[note.inputs_of(terms[key])[0]]):
            del terms[key]
    needed = dict.fromkeys(name for term in terms.values() for name in note.inputs_of(term))
    if all(graph.is_frozen(names[name]) for name in needed):
        return None
    _refuse_frozen(graph, needed, names, path)
    inputs: dict[str, Array | Lazy] = {}
    for name in needed:
        source.check_readable(key := graph.tensor_key(names[name]) or "", None)
        inputs[name] = source.lazy(key)
    computed = note.Terms(inputs, path)
    tensors = {key: computed.lazy(term) for key, term in terms.items()}
    forms = {key: graph.forms.get(names[note.inputs_of(term)[0]]) for key, term in terms.items()}
    tags = {key: form.tag for key, form in forms.items() if form and form.tag}

    is_adapter = part.kind == "adapter"
    others = [CONFIG if is_adapter else ADAPTER_CONFIG]
    others += [GENERATION_CONFIG] if part.files else []
    files = {} if part.folder else {n: text for n, text in found.items() if n not in others}
    files |= {name: text.encode() for name, text in part.files.items()}
    if CONFIG in files:
        files[CONFIG] = _with_dtype(files[CONFIG], contents, tensors)
    is_diffusion = "_class_name" in configuration.fields_of(files.get(CONFIG))
    is_diffusion |= pathnames.basename(path).startswith(DIFFUSION)
    folder = pathnames.join(export.path, part.folder) if part.folder else export.path
    weights = export._replace(path=folder, tensors=tensors, tags=tags)
    stem = ADAPTER if is_adapter else DIFFUSION if is_diffusion else MODEL
    groups = collections.defaultdict(list)
    for key, term in terms.items():
        groups[note.shared_memory(term) or key].append(key)
    return Folder(part.folder, stem, weights, list(groups.values()), files, part.parameters)


def _with_dtype(config: bytes, contents: Contents, tensors: Mapping[str, Array | Lazy]) -> bytes:
    """`from_pretrained` casts to the type in the configuration, which would undo our cast."""
    sizes: collections.Counter[str] = collections.Counter()
    for tensor in tensors.values():
        dtype, shape = layout_of(tensor)
        if shape and dtype.is_floating and dtype.size > 1:
            sizes[dtype.name] += size_of(tensor)
    graph, original = contents.original_graph, contents.original
    keys = (graph.tensor_key(n) for n in contents.graph.attributes if n in contents.graph.origins)
    gone = {original.info(key).dtype.name for key in keys if key} - sizes.keys()
    return configuration.finished(
        config, gone if sizes else (), max(sizes, key=sizes.__getitem__, default=None)
    )
