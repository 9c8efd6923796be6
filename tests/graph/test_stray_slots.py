"""Slots whose variable is outside the checkpoint are refused, unless it is left out on purpose."""

import os

import numpy as np
import pytest

from checkpoint import Checkpoint, UnsavableError
from tests.helpers import Node
from trackable import Optimizer, Variable, untracked


def trained(moment):
    net = Node(body=Node(w=Variable(np.ones(2), name="w")), head=Node(v=Variable(np.ones(2))))
    opt = Optimizer()
    opt.add_slot(net.body.w, "m", moment)
    opt.add_slot(net.head.v, "m", moment)
    return net, opt


def test_they_are_refused_and_nothing_is_written(tmp_path):
    net, opt = trained(1)
    opt.variables = untracked([net.body.w, net.head.v])
    with pytest.raises(UnsavableError, match=r"opt: .* 1 of those .*\(w\).*untracked"):
        Checkpoint(head=net.head, opt=opt, other=untracked(Variable(1))).write(tmp_path / "a")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("has_root", [False, True])
@pytest.mark.parametrize("choose", [lambda n: n, lambda n: n.body.w, lambda n: {"a": [n.body.w]}])
def test_what_is_handed_over_as_untracked_is_left_out_with_its_slots(choose, has_root, prefix):
    def run(net, opt):
        head = {"root" if has_root else "head": net.head}
        return Checkpoint(**head, opt=opt, rest=untracked(choose(net)))

    run(*trained(1)).write(prefix)
    net, opt = trained(2)
    run(net, opt).read(prefix).assert_consumed()
    assert opt.get_slot(net.head.v, "m")[0] == 1 and opt.get_slot(net.body.w, "m")[0] == 2
