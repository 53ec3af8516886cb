import itertools

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from canter.data.keys import leaves_of
from canter.envs import step_mdp


def transition(group=()):
    now = [(*group, name) for name in ("action", "observation", "done", "other")] + [("kept", "inner")]
    following = [("next", *group, name) for name in ("observation", "reward", "done", "extra")]
    return TensorDict({key: torch.randn(2) for key in now + following}, [2])


def test_defaults():
    data = transition()
    result = step_mdp(data)
    assert set(result.keys()) == {"observation", "done", "other", "extra", "kept"}
    assert all(result[key] is data["next", key] for key in ("observation", "done", "extra"))
    assert all(result[key] is data[key] for key in ("other", ("kept", "inner")))
    result["kept", "new"] = torch.zeros(2)
    assert "new" not in data["kept"]
    target = TensorDict({}, [2])
    assert step_mdp(data, target) is target
    assert (target["done"] == data["next", "done"]).all()


@pytest.mark.parametrize("group", [(), ("agents",), ("a", "b")])
def test_equals_torchrls(torchrl, group):
    keys = {f"{kind}_keys": [(*group, kind) if group else kind] for kind in ("reward", "done", "action")}
    for flags in itertools.product((False, True), repeat=4):
        data = transition(group)
        ours, theirs = (function(data, None, *flags, **keys) for function in (step_mdp, torchrl.envs.step_mdp))
        assert_close(leaves_of(ours), leaves_of(theirs))
