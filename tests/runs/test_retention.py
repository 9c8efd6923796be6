import math

import pytest

from checkpoint.runs import retention
from checkpoint.runs.saves import Save

METRICS = {"e": None, "d": 1, "c": math.nan, "b": 1, "a": 3}
SAVES = [Save(name, 10 * (ord(name) - 96), metric) for name, metric in METRICS.items()]


@pytest.mark.parametrize(
    ("policies", "kept"),
    [
        ([], ""),
        ([retention.latest(2)], "ed"),
        ([retention.latest(None)], "edcba"),
        ([retention.best(1, "min")], "b"),
        ([retention.best(3, "max")], "dba"),
        ([retention.best(0, "min")], ""),
        ([retention.spaced(15, since=0)], "db"),
        ([retention.spaced(0, since=0)], ""),
        ([retention.latest(1), retention.best(1, "max"), retention.named({"c", "z"})], "eca"),
    ],
)
def test_a_save_is_kept_if_any_policy_wants_it(policies, kept):
    wanted, others = ("".join(s.name for s in part) for part in retention.split(SAVES, *policies))
    assert (wanted, others) == (kept, "".join(name for name in METRICS if name not in kept))
