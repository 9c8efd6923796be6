"""Entering in the ledger what a restore cannot put right, although every value has a fate."""

from __future__ import annotations

from checkpoint.formats.bundle.index import Entry
from checkpoint.graph import keys
from checkpoint.graph.matching.pairs import Match
from checkpoint.restoring.ledger import Ledger, Remark


def enter_remarks(ledger: Ledger, match: Match) -> None:
    graph = ledger.graph
    for pair, node in match.tied:
        has_value = node in graph.attributes or graph.is_data(node)
        if has_value and not _are_copies(ledger, pair.node, node):
            ledger.remarks[Remark.TIED].append(f"{graph.path(pair.node)} and {graph.path(node)}")
    for pair in match.pairs if match.has_own_rules else ():
        if pair.adapter.has_own_rules:
            for path, reason in pair.adapter.unrestorable(pair.obj).items():
                ledger.remarks[reason].append(keys.join_path(pair.path, path))


def _are_copies(ledger: Ledger, *nodes: int) -> bool:
    """Tell whether the index gives the nodes' tensors one checksum."""
    infos = [ledger.infos.get(ledger.graph.tensor_key(node) or "") for node in nodes]
    marks = {(i.dtype, i.shape, i.crc) if isinstance(i, Entry) and i.crc else None for i in infos}
    return len(marks) == 1 and None not in marks
