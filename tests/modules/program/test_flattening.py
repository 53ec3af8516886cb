"""A flattened policy must give what calling it gives."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule, TensorDictSequential
from torch import distributions, nn
from torch.testing import assert_close

from canter.data.keys import leaves_of
from canter.envs import ExplorationType, set_exploration_type
from canter.modules import MLP, Actor, NormalParamExtractor, OneHotCategorical, ProbabilisticActor, TanhNormal
from canter.modules.program import BatchShape, Opaque, flatten, run


class Doubling(TensorDictModule):
    def forward(self, data):
        data = super().forward(data)
        return data.set("action", data["action"] * 2)


def gaussian(family, **options):
    body = TensorDictModule(nn.Sequential(MLP(3, 4), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    return ProbabilisticActor(body, ["loc", "scale"], distribution_class=family, return_log_prob=True, **options)


def categorical(family):
    body = TensorDictModule(MLP(3, 4), ["observation"], ["scores"])
    return ProbabilisticActor(body, {"logits": "scores"}, distribution_class=family, return_log_prob=True)


def hooked():
    actor = Actor(MLP(3, 2))
    actor.register_forward_hook(lambda module, inputs, data: data.set("action", data["action"] + 1))
    return actor


def composite():
    body = TensorDictModule(
        lambda x: (x, x[:, :2]), ["observation"], [("params", "a", "logits"), ("params", "b", "logits")]
    )
    options = {"distribution_map": dict.fromkeys("ab", distributions.Categorical)}
    return ProbabilisticActor(
        body,
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs=options,
        return_log_prob=True,
    )


UNDERSTOOD = {
    "tanh normal": lambda: gaussian(TanhNormal, distribution_kwargs={"low": 0, "high": 3}),
    "torch normal": lambda: gaussian(distributions.Normal),
    "torch categorical": lambda: categorical(distributions.Categorical),
    "one-hot": lambda: categorical(OneHotCategorical),
    "nested input": lambda: Actor(lambda group: group["x"] * 2, ["group"]),
    "absent input": lambda: Actor(lambda x, state: x if state is None else state, ["observation", "state"]),
    "dict output": lambda: Actor(lambda x: {"action": x + 1, "unused": x}),
    "ignored output": lambda: Actor(lambda x: (x + 1, x), out_keys=["action", "_"]),
}
CALLED = {
    "subclass": lambda: Doubling(MLP(3, 2), ["observation"], ["action"]),
    "hook": hooked,
    "keywords": lambda: TensorDictModule(lambda *, x: x + 1, {"observation": "x"}, ["action"], out_to_in_map=False),
    "selected": lambda: TensorDictSequential(Actor(MLP(3, 2), out_keys=["h"]), Actor(MLP(2, 2), ["h"])).select_out_keys(
        "action"
    ),
    "composite": composite,
    "function": lambda: lambda data: data.set("action", -data["observation"]),
}


@pytest.mark.parametrize("mode", [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC, ExplorationType.MODE])
@pytest.mark.parametrize("name", [*UNDERSTOOD, *CALLED])
def test_flattened_equals_called(name, mode):
    policy = {**UNDERSTOOD, **CALLED}[name]()
    steps = flatten(policy)
    assert any(isinstance(step, Opaque) for step in steps) == (name in CALLED)
    data = TensorDict({"observation": torch.randn(6, 3), ("group", "x"): torch.randn(6, 2)}, [6])
    with set_exploration_type(mode):
        torch.manual_seed(1)
        flattened = run(steps, leaves_of(data), BatchShape([6]))
        torch.manual_seed(1)
        assert_close(flattened, leaves_of(policy(data.clone())))


def test_a_misspelt_input_is_named():
    with pytest.raises(KeyError, match=r"'observaton'.*Did you mean 'observation'"):
        run(flatten(Actor(MLP(3, 2), ["observaton"])), {"observation": torch.zeros(3)}, BatchShape([]))
