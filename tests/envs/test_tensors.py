"""Envs on tensors: the same data as on arrays, gradients, and nothing read on the host."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from canter import envs
from canter.collectors import Collector
from canter.data import Bounded, Composite, Unbounded
from canter.envs import EnvBase, IsaacLabWrapper, SerialEnv, TorchEnv, TransformedEnv, VmasEnv, check_env_specs
from canter.envs.rollout import Rollout
from canter.errors import InputError
from tests import simulators
from tests.device_emulator import Emulator, second_device


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_each_step_is_gymnasiums(name):
    env = TorchEnv.make(name, 3)
    env.set_seed(0)
    check_env_specs(env)
    steps, plain = env.rollout(210, break_when_any_done=False), gymnasium.make(name)
    assert env.observation_spec["observation"].high[0].tolist() == pytest.approx(plain.observation_space.high.tolist())
    for step in steps.reshape(-1):
        if not step["elapsed"]:
            plain.reset()
        plain.unwrapped.state = step["state"].double().numpy()
        seen, *outcome, _ = plain.step(step["action"].numpy())
        np.testing.assert_allclose(step["next", "observation"], seen, atol=1e-4)
        assert [step["next", key].item() for key in ("reward", "terminated", "truncated")] == pytest.approx(
            outcome, abs=1e-4
        )
    assert steps["next", "done"].sum() >= 3


def test_first_states_are_spread_as_gymnasiums_and_follow_the_seed():
    env = TorchEnv.make("Pendulum-v1", 4000)
    firsts = [env.set_seed(seed) and env.reset()["state"] for seed in (1, 1, 2)]
    assert torch.equal(firsts[0], firsts[1])
    assert (firsts[0] / torch.tensor([np.pi, 1])).std(0).tolist() == pytest.approx([3**-0.5] * 2, abs=0.02)
    assert abs(np.corrcoef(firsts[2][:, 0], env.reset()["state"][:, 0])[0, 1]) < 0.06


TRANSFORMS = {
    "episodes": lambda: [envs.StepCounter(7), envs.RewardSum(), envs.InitTracker()],
    "frames": lambda: [envs.CatFrames(3, -1, ["observation"]), envs.CatTensors(["observation"], "observation")],
    "norms": lambda: [
        envs.VecNorm(),
        envs.ObservationNorm(1.0, 2.0),
        envs.RewardScaling(0, 3),
        envs.RewardClipping(0, 1),
    ],
    "skip": lambda: [envs.FrameSkipTransform(3), envs.TensorDictPrimer(extra=Unbounded((2,)), default_value=2.0)],
}


class Leaning(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("edge", torch.tensor(0.01))

    def forward(self, observation):
        return (observation[..., -1] < self.edge).long()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_device_collects_what_arrays_do_and_the_host_reads_none_of_it(name):
    def made(device):
        env = TransformedEnv(TorchEnv.make("CartPole-v1", 3, device=device), envs.Compose(*TRANSFORMS[name]()))
        env.set_seed(0)
        return env, TensorDictModule(Leaning(), ["observation"], ["action"]).to(device)

    loop = Rollout(*made("cpu"))
    wanted = [loop.run(12) for _ in range(2)]
    with second_device() as device:
        collector, replays = Collector(*made(device.name), frames_per_batch=36, cudagraph_policy=True), Emulator.replays
        with device.unread():
            batches = [collector.next() for _ in range(2)]
        assert batches[1].device.type == device.name
        batches = [batch.cpu() for batch in batches]
    assert Emulator.replays > replays
    for batch, columns in zip(batches, wanted, strict=True):
        for key, column in columns.items():
            np.testing.assert_allclose(batch[key], column, rtol=1e-4, atol=1e-5, err_msg=str(key))
    whole = torch.cat(batches, 1)
    numbers = whole["collector", "traj_ids"]
    assert torch.equal(numbers[:, 1:] != numbers[:, :-1], whole["next", "done"][:, :-1, 0])
    assert numbers.unique().tolist() == list(range(numbers.max() + 1))
    assert numbers.max() > 3


class Drifting(EnvBase):
    """As TorchRL's users write one. It works in place, and would lose its other rows to a partial reset."""

    def __init__(self, device=None):
        super().__init__(device=device, batch_size=[2])
        self.observation_spec = Composite(place=Unbounded((2, 1)), shape=[2])
        self.action_spec, self.resets = Bounded(-1, 1, (2, 1)), 0

    def _reset(self, tensordict):
        self.time, self.resets = 0, self.resets + 1
        return TensorDict(place=torch.ones(2, 1, device=self.device), batch_size=[2])

    def _step(self, tensordict):
        self.time += 1
        place = tensordict["place"].add_(tensordict["action"])
        return TensorDict(
            place=place, reward=-place.square(), done=torch.full_like(place, self.time == 3).bool(), batch_size=[2]
        )

    def _set_seed(self, seed):
        pass


class Pushing(nn.Module):
    def __init__(self):
        super().__init__()
        self.push = nn.Parameter(torch.tensor(0.1))

    def forward(self, place):
        return self.push.expand_as(place)


def test_a_rollout_passes_gradients_through_the_env_and_its_transforms_and_a_collector_does_not():
    env = TransformedEnv(Drifting(), envs.Compose(envs.RewardScaling(0, 2), envs.CatFrames(2, -1, ["place"], ["both"])))
    policy = TensorDictModule(Pushing(), ["place"], ["action"])
    for _ in range(2):
        steps = env.rollout(5, policy)
        (grad,) = torch.autograd.grad(steps["next", "reward"][0].sum(), policy.parameters())
        assert grad == pytest.approx(-4 * sum(n * (1 + 0.1 * n) for n in (1, 2, 3)))
    assert steps["place"][0, :, 0].tolist() == pytest.approx([1, 1.1, 1.2])
    with torch.no_grad():
        torch.testing.assert_close(env.rollout(5, policy), steps.detach())
    assert not Collector(env, policy, frames_per_batch=8).next().requires_grad


def test_an_env_that_does_not_say_so_is_reset_only_when_an_episode_has_ended():
    with second_device() as device:
        env = Drifting(device.name)
        collector, reads = Collector(env, frames_per_batch=14), device.reads
        assert collector.next()["place"].device.type == device.name
        assert env.resets == 3
        assert device.reads - reads == 7 + 2  # A flag at each step, and at a reset whether it is of all rows.


def test_a_batch_of_envs_on_tensors_holds_arrays():
    check_env_specs(env := SerialEnv(2, partial(TorchEnv.make, "Pendulum-v1")))
    assert env.rollout(3)["observation"].shape == (2, 3, 3)


@pytest.mark.parametrize(
    "make, has_final",
    [
        (simulators.Direct, False),
        (partial(simulators.Managed, compute_final_obs=True), True),
        (simulators.Mjlab, False),
        (partial(simulators.Mjlab, auto_reset=False), True),
        (simulators.ManiSkill, True),
        (partial(simulators.ManiSkill, auto_reset=False), True),
    ],
)
def test_a_simulators_last_step_never_shows_the_next_episode(make, has_final):
    env = IsaacLabWrapper(make())
    collector, key = Collector(env, frames_per_batch=28), env.observation_keys[0]
    steps = torch.cat([collector.next() for _ in range(2)], 1)
    counts, lengths = torch.arange(14) % torch.tensor([[3], [4], [5], [6]]), torch.tensor([[3], [4], [5], [6]])
    ends = counts + 1 == lengths
    assert torch.equal(steps[key][..., 0].long(), counts)
    assert torch.equal(steps["next", key][..., 0].long(), counts + (1 if has_final else ~ends))
    assert torch.equal(steps["next", key][..., 1], steps[key][..., 1])
    assert torch.equal(steps["next", "done"][..., 0], ends)
    assert torch.equal(steps["next", "terminated"][..., 0], ends & (lengths % 2 == 0))
    torch.testing.assert_close(steps["next", "reward"], 1 - (steps["action"] - steps[key][..., 1:]).abs())


def test_a_finite_horizon_ends_for_good():
    steps = IsaacLabWrapper(simulators.Direct(is_finite_horizon=True)).rollout(8, break_when_any_done=False)
    assert steps["next", "terminated"].sum() == steps["next", "done"].sum() == 6


def test_a_limit_of_ones_own_resets_the_simulator_or_says_that_it_cannot():
    def steps(simulator):
        return TransformedEnv(IsaacLabWrapper(simulator), envs.StepCounter(4)).rollout(12, break_when_any_done=False)

    assert steps(simulators.Managed())["policy"][..., 0].amax(1).tolist() == [2, 3, 3, 3]
    with pytest.raises(InputError, match="takes no env_ids"):
        steps(simulators.Direct())


@pytest.mark.parametrize("continuous", [True, False])
def test_vmas_gives_what_it_gives_bare(continuous):
    vmas = pytest.importorskip("vmas")
    check_env_specs(env := VmasEnv("balance", num_envs=3, max_steps=5, continuous_actions=continuous))
    env.set_seed(4)
    steps = env.rollout(8, break_when_any_done=False)
    bare = vmas.make_env("balance", 3, continuous_actions=continuous, max_steps=5)
    bare.reset(seed=4)
    for step in steps.unbind(1):
        seen, rewards, done, _ = bare.step(list(step["agents", "action"].unbind(1)))
        torch.testing.assert_close(step["next", "agents", "observation"], torch.stack(seen, 1))
        torch.testing.assert_close(step["next", "agents", "reward"][..., 0], torch.stack(rewards, 1))
        assert torch.equal(step["next", "done"][:, 0], done)
        if done.all():
            bare.reset()
    assert steps["next", "truncated"].sum() == 3


def test_vmas_envs_do_not_share_their_seeds_and_reset_rows_alone():
    pytest.importorskip("vmas")
    first, second = (VmasEnv("simple_tag", num_envs=2, seed=1) for _ in range(2))
    assert list(first.group_map) == ["adversary", "agent"]
    start = first.reset()
    torch.testing.assert_close(start, second.reset())
    again = first.reset(start.clone().set("_reset", torch.tensor([[True], [False]])))
    assert (again["agent", "observation"] == start["agent", "observation"]).flatten(1).all(1).tolist() == [
        False,
        True,
    ]
    with pytest.raises(InputError, match="balance"):
        VmasEnv("balanse")


def test_an_env_that_works_in_numpy_rolls_out_without_gradients():
    class InNumpy(Drifting):
        def _step(self, tensordict):
            return super()._step(
                tensordict.copy().set(
                    "action", torch.tensor(np.asarray(tensordict["action"]) + tensordict["action"].numpy())
                )
            )

    steps = InNumpy().rollout(2, TensorDictModule(Pushing(), ["place"], ["action"]))
    assert steps["action"].numpy().sum() == pytest.approx(0.4)
    assert steps["next", "place"][0, :, 0].tolist() == pytest.approx([1.2, 1.4])
