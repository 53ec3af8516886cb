import copy
import pickle

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.testing import assert_close

import canter.data
import canter.modules
from canter.data import Bounded, Categorical, OneHot
from canter.envs import ExplorationType, GymWrapper, set_exploration_type
from canter.modules import (
    Actor,
    AdditiveGaussianModule,
    EGreedyModule,
    OrnsteinUhlenbeckProcessModule,
    QValueActor,
    QValueModule,
)
from tests import toy_envs

BOX = Bounded(-1, 1, (2,))


def acted(module, action, **more):
    return module(TensorDict({"action": action, **more}, action.shape[:1]))["action"]


@pytest.mark.parametrize("spec", ["Categorical", "OneHot"])
def test_q_values_agree_with_torchrl(torchrl, spec):
    mask = (torch.rand(9, 4) < 0.5) | torch.tensor([False, True, False, False])
    data = TensorDict({"observation": torch.randn(9, 4), "legal": mask}, [9])
    ours, theirs = (
        lib.modules.QValueActor(nn.Identity(), spec=getattr(lib.data, spec)(4), action_mask_key="legal")(data.clone())
        for lib in (canter, torchrl)
    )
    assert_close(ours.to_dict(), theirs.to_dict())


@pytest.mark.parametrize("shape, batch", [((), ()), ((), (3,)), ((1,), ()), ((1,), (3,)), ((3,), (3,)), ((1,), (1,))])
def test_the_greedy_action_fits_its_spec(shape, batch):
    spec = Categorical(4, shape)
    assert spec.is_in(QValueModule(spec=spec)(TensorDict({"action_value": torch.randn(*batch, 4)}, batch))["action"])


@pytest.mark.parametrize("spec", [Categorical(3), OneHot(3)])
def test_epsilon_is_the_chance_for_each_sample_and_the_mask_is_obeyed(spec):
    policy = TensorDictSequential(
        QValueActor(nn.Identity(), spec=spec, action_mask_key="legal"),
        EGreedyModule(spec, 0.4, action_mask_key="legal"),
    )
    row = TensorDict({"observation": torch.tensor([1.0, 9, 0]), "legal": torch.tensor([True, False, True])})
    action = policy(row.expand(4000).clone())["action"]
    shares = action.float().mean(0) if isinstance(spec, OneHot) else action.bincount() / 4000
    assert shares[1] == 0
    assert shares.tolist() == pytest.approx([0.8, 0, 0.2], abs=0.02)


@pytest.mark.parametrize(
    "kind, level", [(EGreedyModule, "eps"), (AdditiveGaussianModule, "sigma"), (OrnsteinUhlenbeckProcessModule, "eps")]
)
def test_schedule_mode_bounds_and_state(kind, level):
    module, edge = kind(BOX, 1.0, 0.2, 100), torch.ones(50, 2)
    explored = acted(module, edge)
    assert BOX.is_in(explored)
    assert not torch.equal(explored, edge)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert torch.equal(acted(module, edge), edge)
    module.step(50)
    restored = kind(BOX, 1.0, 0.2, 100)
    restored.load_state_dict(module.state_dict())
    for twin in (restored, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        twin.step(25)
        assert getattr(twin, level).item() == pytest.approx(0.4)
        getattr(twin, level).zero_()
        assert torch.equal(acted(twin, edge), edge)
    module.step(1000)
    assert getattr(module, level).item() == pytest.approx(0.2)


def test_gaussian_noise():
    noise = acted(AdditiveGaussianModule(sigma_init=0.5, mean=2, std=3), torch.zeros(5000, 2))
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((1, 1.5), abs=0.05)


def test_ornstein_uhlenbeck_noise_carries_on_and_restarts_with_each_episode():
    env = GymWrapper(toy_envs.Counting(3, action_space=toy_envs.spaces.Box(-9, 9, (1,))))
    noise = OrnsteinUhlenbeckProcessModule(env.action_spec, eps_init=0.5, theta=0.5, mu=8, sigma=0, dt=1)
    with set_exploration_type(ExplorationType.RANDOM):
        rollout = env.rollout(5, TensorDictSequential(Actor(torch.zeros_like), noise), break_when_any_done=False)
    assert rollout["action"].flatten().tolist() == [2, 3, 3.5, 2, 3]
    state = {"_ou_prev_noise": torch.full((2, 1), 4.0), "is_init": torch.tensor([[True], [False]])}
    assert acted(noise, torch.zeros(2, 1), **state).flatten().tolist() == [2, 3]
    spread = acted(OrnsteinUhlenbeckProcessModule(BOX), torch.zeros(5000, 2)).std()
    assert spread.item() == pytest.approx(0.2 * 0.01**0.5, rel=0.05)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: QValueModule(), "action_space or spec"),
        (lambda: QValueModule("onehot"), "Did you mean 'one_hot'"),
        (lambda: QValueModule(spec=BOX), "Categorical or OneHot"),
        (lambda: QValueModule(spec=OneHot(3))(TensorDict(action_value=torch.ones(4))), "4 values for 3"),
        (lambda: EGreedyModule(BOX, 0.1, 0.5), "eps_end <= eps_init"),
        (lambda: acted(EGreedyModule(BOX), torch.zeros(4, 3)), "does not end in"),
        (lambda: AdditiveGaussianModule(Categorical(2)), "continuous"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
