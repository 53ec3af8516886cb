import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close

from canter.data import Bounded, Composite, NonTensor, Unbounded
from canter.data.keys import leaves_of
from canter.envs import GymEnv, GymWrapper, SerialEnv, check_env_specs, step_mdp
from canter.modules import MLP, Actor
from tests.toy_envs import Counting, Masked, Walk


def flat(tensor):
    return tensor.squeeze(-1).tolist()


def counting(*lengths):
    return SerialEnv(len(lengths), [lambda n=n: GymWrapper(Counting(n)) for n in lengths])


def test_each_step_keeps_its_own_values_and_next_holds_the_true_last_observation():
    data = GymWrapper(Counting(3)).rollout(5, break_when_any_done=False)
    assert (data.batch_size, data.names) == ((5,), ["time"])
    assert flat(data["observation"]) == [0, 1, 2, 0, 1]
    assert flat(data["next", "observation"]) == [1, 2, 3, 1, 2]
    assert flat(data["next", "terminated"]) == flat(data["next", "done"]) == [0, 0, 1, 0, 0]
    assert not data["done"].any()


def test_a_time_limit_is_a_truncation_and_ends_the_rollout():
    data = GymWrapper(Counting(1500, truncate=True)).rollout(10**9)["next"]
    assert flat(data["observation"]) == list(range(1, 1501))
    assert [bool(data[key][-1]) for key in ("done", "terminated", "truncated")] == [True, False, True]


def test_rows_reset_on_their_own():
    data = counting(2, 3).rollout(5, break_when_any_done=False)
    assert flat(data["observation"]) == [[0, 1, 0, 1, 0], [0, 1, 2, 0, 1]]
    assert counting(2, 3).rollout(5).batch_size == (2, 2)


def test_batches_of_batches():
    env = SerialEnv(2, [lambda: counting(1, 2), lambda: counting(3, 2)])
    assert flat(env.rollout(3, break_when_any_done=False)["observation"]) == [
        [[0, 0, 0], [0, 1, 0]],
        [[0, 1, 2], [0, 1, 0]],
    ]


def test_stepping_by_hand_equals_a_rollout():
    env, policy = SerialEnv(2, Walk), Actor(lambda x: torch.tensor([[1.0], [2.0]]), ["x"])
    data, steps = env.reset(), []
    for _ in range(6):
        steps.append(env.step(policy(data)))
        data = step_mdp(steps[-1])
        data = env.reset(data.set("_reset", data["done"]))
    assert_close(leaves_of(torch.stack(steps, 1)), leaves_of(env.rollout(6, policy, break_when_any_done=False)))


def test_a_rollout_can_carry_on():
    env = GymWrapper(Counting(4))
    second = env.rollout(9, auto_reset=False, tensordict=step_mdp(env.rollout(2)[-1]))
    assert flat(second["observation"]) == [2, 3]


def test_recurrent_state_is_fed_back_and_cleared_at_a_reset():
    def remember(observation, memory):
        return torch.tensor([[1, 0], [1, 0]]), (torch.zeros(2, 1) if memory is None else memory) + 10

    policy = TensorDictModule(remember, ["observation", "memory"], ["action", ("next", "memory")])
    data = counting(2, 3).rollout(4, policy, break_when_any_done=False)
    assert flat(data["memory"]) == [[0, 10, 0, 10], [0, 10, 20, 0]]
    assert flat(data["next", "memory"]) == [[10, 20, 10, 20], [10, 20, 30, 10]]


def test_any_kind_of_policy():
    network = MLP(1, 1)
    policies = [
        network,
        Actor(network, ["x"]),
        lambda data: data.set("action", network(data["x"])),
        lambda data: network(data["x"]),
    ]
    first, *others = (Walk().rollout(3, policy)["action"] for policy in policies)
    assert_close(others, [first] * 3)


def test_results_belong_to_the_caller():
    env = counting(3, 3)
    first, step = env.rollout(2), env.rand_step(env.reset())
    copies = first.clone(), step.clone()
    env.rollout(3)
    assert (first == copies[0]).all()
    assert (step == copies[1]).all()


def test_seeds_give_different_repeatable_streams():
    def starts(seed):
        env = SerialEnv(3, lambda: GymEnv("CartPole-v1"))
        env.set_seed(seed)
        return [tuple(row) for row in env.rollout(3)["observation"].flatten(1).tolist()]

    assert starts(0) == starts(0)
    assert len({row[:4] for row in starts(0) + starts(1)}) == 6


def test_an_unlocked_env_takes_its_batch_size_from_the_data():
    env = Walk(locked=False)
    data = env.rollout(20, tensordict=TensorDict({"mass": torch.arange(5.0)}, [5]), break_when_any_done=False)
    assert data["next", "x"].shape == (5, 20, 1)
    assert (data["x"] < 3).all()
    assert (data["mass"] == torch.arange(5.0)[:, None]).all()
    check_env_specs(env, tensordict=TensorDict({}, [5]))
    with pytest.raises(ValueError, match=r"batch size \[5\]"):
        Walk().reset(TensorDict({}, [5]))


def test_step_keeps_gradients():
    action = torch.ones(1, requires_grad=True)
    env = Walk()
    env.step(env.reset().set("action", action))["next", "reward"].backward()
    assert action.grad == -1


def test_a_wrong_action_is_refused_before_the_env_moves():
    simulator = Counting()
    env = GymWrapper(simulator)
    with pytest.raises(ValueError, match=r"'action' has shape \[\].*\[2\]"):
        env.rollout(3, lambda data: data.set("action", torch.tensor(1)))
    with pytest.raises(KeyError, match="'action'"):
        env.step(env.reset())
    assert not simulator.actions


def test_random_actions_obey_a_mask():
    for categorical in (False, True):
        data = SerialEnv(2, lambda c=categorical: GymWrapper(Masked(), c)).rollout(50, break_when_any_done=False)
        index = data["action"] if categorical else data["action"].argmax(-1)
        assert data["action_mask"].gather(-1, index[..., None]).all()


class Talking(Walk):
    def __init__(self):
        super().__init__()
        self.observation_spec["words"] = NonTensor(())

    def _reset(self, tensordict):
        return super()._reset(tensordict).set_non_tensor("words", [])

    def _step(self, tensordict):
        return super()._step(tensordict).set_non_tensor("words", [*tensordict["words"], "on"])


def test_python_objects_pass_through():
    data = SerialEnv(2, Talking).rollout(3, lambda data: torch.tensor([[2.0], [1.0]]), break_when_any_done=False)
    assert data.get("words").tolist() == [[[], ["on"], []], [[], ["on"], ["on", "on"]]]


def test_unlike_envs_cannot_be_batched():
    makers = [lambda: GymWrapper(Counting()), lambda: GymWrapper(Counting(action_space=spaces.Discrete(3)))]
    with pytest.raises(ValueError, match="'action'"):
        SerialEnv(2, makers)


def test_a_subclass_of_an_adapter_is_called():
    class Generous(GymWrapper):
        def _step(self, tensordict):
            return super()._step(tensordict).set("reward", torch.tensor([5.0]))

    assert (SerialEnv(2, lambda: Generous(Counting())).rollout(2)["next", "reward"] == 5).all()


@pytest.mark.parametrize(
    "spec, message",
    [
        (Composite(x=Unbounded((2,))), r"'x' from reset has shape \[1\], but its spec has \[2\]"),
        (Composite(x=Unbounded((1,), dtype=torch.float64)), "'x' from reset has dtype torch.float32"),
        (Composite(x=Bounded(-1, 0, (1,))), "'x' from step has values .* outside"),
        (Composite(x=Unbounded(), y=Unbounded()), "did not return 'y'"),
        (Composite(), "'x' from reset is in no spec"),
    ],
)
def test_check_env_specs_says_what_is_wrong(spec, message):
    env = Walk()
    check_env_specs(env)
    env.observation_spec = spec
    with pytest.raises(AssertionError, match=message):
        check_env_specs(env)


def test_layout_and_values_equal_torchrls(torchrl):
    import canter.envs

    results = []
    for lib in (canter.envs, torchrl.envs):
        transforms = lib.Compose(
            lib.StepCounter(7),
            lib.RewardSum(),
            lib.InitTracker(),
            lib.ObservationNorm(1.0, 2.0, in_keys=["observation"]),
        )
        env = lib.TransformedEnv(lib.GymEnv("CartPole-v1"), transforms)
        env.base_env.unwrapped.np_random = np.random.default_rng(3)
        push = TensorDictModule(lambda x: torch.tensor([0, 1]), ["observation"], ["action"])
        results.append(leaves_of(env.rollout(7, push)))
    assert_close(*results)
    assert np.array_equal(results[0]["next", "truncated"][:, 0], [0] * 6 + [1])
