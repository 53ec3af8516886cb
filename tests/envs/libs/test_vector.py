import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation

from canter.envs import GymEnv, GymWrapper, MultiThreadedEnv, SerialEnv, StepCounter, TransformedEnv, check_env_specs
from canter.errors import InputError
from tests import toy_envs
from tests.toy_envs import Counting

modes = pytest.mark.parametrize("mode", list(AutoresetMode))


def assert_same(ours, theirs):
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    for key, value in theirs.items(True, True):
        torch.testing.assert_close(ours[key], value, rtol=0, atol=0, msg=str(key))


def played(env, steps=12, seed=0):
    env.set_seed(seed)
    return env.rollout(steps, break_when_any_done=False)


@modes
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_every_step_is_a_transition_and_next_holds_the_last_observation(kind, mode):
    def member(*args):
        # A same-step worker has reset the array that Counting reuses before anything is sent.
        lost = kind is AsyncVectorEnv and mode is AutoresetMode.SAME_STEP
        return lambda: TransformObservation(Counting(*args), np.copy, None) if lost else Counting(*args)

    with GymWrapper(kind([member(3), member(2, True)], autoreset_mode=mode)) as env:
        data = played(env, 6)
        assert [len(actions) for actions in env.get_attr("actions")] == [6, 6]
    assert data["observation"][..., 0].tolist() == [[0, 1, 2, 0, 1, 2], [0, 1, 0, 1, 0, 1]]
    assert data["next", "observation"][..., 0].tolist() == [[1, 2, 3, 1, 2, 3], [1, 2, 1, 2, 1, 2]]
    assert data["next", "reward"].eq(1).all()
    assert data["next", "terminated"][..., 0].tolist() == [[False, False, True] * 2, [False] * 6]
    assert data["next", "truncated"][..., 0].tolist() == [[False] * 6, [False, True] * 3]


@modes
@pytest.mark.parametrize("make", [lambda: gymnasium.make("Blackjack-v1"), toy_envs.Masked, toy_envs.mixed])
def test_a_vector_env_gives_what_a_serial_env_gives(make, mode):
    # The counter also resets rows that the simulator has not ended.
    vector = TransformedEnv(GymWrapper(SyncVectorEnv([make] * 3, autoreset_mode=mode)), StepCounter(2))
    serial = TransformedEnv(SerialEnv(3, lambda: GymWrapper(make())), StepCounter(2))
    check_env_specs(vector)
    for seed in (0, 1):
        assert_same(played(vector, seed=seed), played(serial, seed=seed))


def test_num_envs():
    assert_same(played(GymEnv("CartPole-v1", num_envs=2), 40), played(SerialEnv(2, lambda: GymEnv("CartPole-v1")), 40))


def assert_real_cartpole(data):
    """Each transition follows from its own observation, and only rows that ended start afresh."""
    before, after, done = data["observation"], data["next", "observation"], data["next", "done"][..., 0]
    torch.testing.assert_close(after[..., 0], before[..., 0] + 0.02 * before[..., 1])
    assert data["next", "reward"].eq(1).all()
    assert (done.any(0) & ~done.all(0)).any()
    assert torch.equal(done, after[..., 2].abs() > np.radians(12))
    assert torch.equal((before[:, 1:] != after[:, :-1]).any(-1), done[:, :-1])
    assert before[:, 1:][done[:, :-1]].abs().max() <= 0.05


def test_gymnasiums_numpy_cartpole():
    assert_real_cartpole(played(GymWrapper(gymnasium.make_vec("CartPole-v1", 4)), 80))


def test_a_vector_env_that_cannot_reset_one_row_is_refused():
    class Unknown(CartPoleVectorEnv):
        pass

    with pytest.raises(InputError, match="reset_mask"):
        played(GymWrapper(Unknown(4)), 80)


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_vector_wrappers_keep_what_they_hold_of_the_rows_that_go_on(mode):
    counted = wrappers.vector.RecordEpisodeStatistics(gymnasium.make_vec("CartPole-v1", 4, mode), buffer_length=999)
    seen = wrappers.vector.NormalizeObservation(counted)
    paid = wrappers.vector.NormalizeReward(seen, gamma=1.0)
    done = played(GymWrapper(paid), 300)["next", "done"][..., 0]
    lengths = [np.diff([-1, *row.nonzero()[:, 0].tolist()]).tolist() for row in done]
    assert sorted(counted.length_queue) == sorted(length for row in lengths for length in row)
    assert seen.obs_rms.count == pytest.approx(4 * 301 + done[:, :-1].sum().item(), abs=0.01)
    returns = [step + 1 for row in lengths for length in row for step in range(length)]
    assert paid.return_rms.var == pytest.approx(np.var(returns), rel=0.25)


def test_an_async_env_that_would_drop_an_action_is_refused():
    env = AsyncVectorEnv([Counting], shared_memory=False)
    with pytest.raises(InputError, match="shared_memory"):
        GymWrapper(env)
    env.close()


def test_envpool():
    pytest.importorskip("envpool")
    with MultiThreadedEnv(4, "CartPole-v1") as env:
        check_env_specs(env)
        data = played(env, 80)
        assert_real_cartpole(data)
        assert_same(played(env, 80), data)
        starts = torch.cat([played(env, 1, seed)["observation"][:, 0] for seed in (0, 1)])
        assert len(starts.unique(dim=0)) == 8
    with pytest.raises(InputError, match="Did you mean 'CartPole-v1'"):
        MultiThreadedEnv(2, "CartPol-v1")
    with pytest.raises(InputError, match="batch_size"):
        MultiThreadedEnv(4, "CartPole-v1", create_env_kwargs={"batch_size": 2})


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_ales_own_vector_env(mode):
    ale = pytest.importorskip("ale_py")
    games = ale.AtariVectorEnv("pong", 2, autoreset_mode=mode, max_num_frames_per_episode=60, num_threads=1)
    data = played(GymWrapper(games), 30)
    assert data["next", "truncated"].any(1).all()
    assert torch.equal(data["next", "observation"][:, :, :3], data["observation"][:, :, 1:])
