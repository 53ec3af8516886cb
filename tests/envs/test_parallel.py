import functools
import os
import pickle
import threading

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from canter.envs import (
    EnvCreator,
    GymEnv,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNorm,
    check_env_specs,
)
from canter.errors import InputError
from tests.toy_envs import Walk
from tests.worker_envs import Noisy, counting, plain


def seeded_rollout(env, seed=0, policy=None, steps=40):
    env.set_seed(seed)
    return env.rollout(steps, policy, break_when_any_done=False)


@pytest.mark.parametrize("use_buffers", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: TransformedEnv(GymEnv("CartPole-v1"), StepCounter(15)),
        lambda: GymEnv("Blackjack-v1"),
        lambda: Walk((2,)),
        Noisy,
    ],
    ids=["transformed", "nested", "batched", "global generators"],
)
def test_it_gives_exactly_what_a_serial_env_gives(make, use_buffers):
    serial = SerialEnv(3, make)
    with ParallelEnv(3, make, num_processes=2, use_buffers=use_buffers) as parallel:
        assert parallel.row_layout.specs == serial.row_layout.specs
        check_env_specs(parallel)
        expected = seeded_rollout(serial)
        assert expected["next", "done"].any()
        assert plain(seeded_rollout(parallel)) == plain(expected)


def test_lambdas_work_under_spawn():
    name = "CartPole-v1"
    with ParallelEnv(2, lambda: GymEnv(name), num_processes=1, mp_start_method="spawn") as env:
        assert plain(seeded_rollout(env)) == plain(seeded_rollout(SerialEnv(2, lambda: GymEnv(name))))


@pytest.mark.parametrize("seeds", [True, False])
def test_three_workers_and_two_seeds_give_six_repeatable_streams(seeds):
    with ParallelEnv(3, functools.partial(Noisy, seeds), num_processes=3) as env:
        assert env.reset()["x"].unique().numel() == 9, "forked workers share a generator's state"
        first, second, again = (seeded_rollout(env, seed, steps=1)["x"] for seed in (0, 1, 0))
    assert torch.cat([first, second]).unique().numel() == 18
    assert torch.equal(first, again)


def test_steps_and_partial_resets_belong_to_the_caller():
    with ParallelEnv(3, counting, create_env_kwargs=[{"length": 9}] * 3, num_processes=2) as env:
        first = env.rand_step(env.reset())
        second = env.rand_step(first["next"].exclude("reward"))
        mask = torch.tensor([[False], [True], [False]])
        assert env.reset(second["next"].clone().set("_reset", mask))["observation"].flatten().tolist() == [2, 0, 2]
        assert env.rand_step()["next", "observation"].flatten().tolist() == [3, 1, 3]
        assert first["next", "observation"].flatten().tolist() == [1, 1, 1]


def test_what_the_policy_writes_reaches_the_env_and_no_array_is_pickled(monkeypatch):
    class Echo(Walk):
        def _step(self, tensordict):
            return super()._step(tensordict).set("echo", tensordict["note"] + 1)

    policy = TensorDictModule(lambda x: (x * 0, x.expand(2, 5000) + 4), ["x"], ["action", "note"])
    with ParallelEnv(2, Echo) as env:
        sizes, loads = [], pickle.loads
        monkeypatch.setattr(pickle, "loads", lambda text: sizes.append(len(text)) or loads(text))
        assert (env.rollout(3, policy)["next", "echo"] == 5).all()
    assert 0 < max(sizes) < 1000


def test_workers_have_one_thread_and_the_callers_variables(monkeypatch):
    class Reporting(Walk):
        def _reset(self, tensordict):
            return TensorDict(
                {"x": [float(os.environ["LEVEL"])], "threads": torch.get_num_threads(), "id": os.getpid()}
            )

    ParallelEnv(1, Walk).close()  # The fork server has now started, without the variable.
    monkeypatch.setenv("LEVEL", "7")
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    with ParallelEnv(4, Reporting, num_processes=2) as env:
        data = env.reset()
    assert data["x"].flatten().tolist() == [7] * 4
    assert data["threads"].tolist() == [1] * 4
    assert data["id"].unique_consecutive(return_counts=True)[1].tolist() == [2, 2]


def test_normalisers_are_saved_loaded_and_frozen():
    def make():
        return TransformedEnv(GymEnv("CartPole-v1"), VecNorm(["observation"]))

    serial = SerialEnv(2, make)
    with ParallelEnv(2, make) as env:
        seeded_rollout(serial, 1)
        env.load_state_dict(serial.state_dict())
        assert plain(seeded_rollout(env.eval())) == plain(seeded_rollout(serial.eval()))
        torch.testing.assert_close(env.state_dict(), serial.state_dict())


def test_an_env_creator_survives_the_standard_pickler():
    creator = pickle.loads(pickle.dumps(EnvCreator(lambda length: counting(length), {"length": 2})))
    assert len(creator().rollout(9)) == 2
    with ParallelEnv(2, creator, create_env_kwargs={"length": 4}) as env:
        assert env.rollout(9).batch_size == (2, 4)


def test_bad_arguments_are_named():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be sent to a worker.*lock"):
        ParallelEnv(2, lambda: lock and Walk())
    with pytest.raises(ValueError, match="Envs 0 and 1 cannot be batched"):
        ParallelEnv(2, [Walk, counting]).rollout(2, return_contiguous=True)
    for options in ({"num_processes": 3}, {"timeout": 0}, {"mp_start_method": "knife"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            ParallelEnv(2, Walk, **options)
    env = ParallelEnv(1, Walk)
    env.close()
    env.close()
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()
