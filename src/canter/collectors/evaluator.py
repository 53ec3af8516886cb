"""Evaluating a policy while it goes on learning."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
from tensordict import TensorDict
from torch import nn

from canter.collectors.setup import EnvSource, Setup
from canter.collectors.weights import Weights, check_weights, load_weights, packed, unpacked, weights_of
from canter.data.columns import Row
from canter.envs import Compose, EnvBase, ExplorationType, TransformedEnv, set_exploration_type
from canter.envs.rollout import Policy, Rollout
from canter.errors import suggest
from canter.processes.process import CLOSE_SECONDS, Process
from canter.processes.remote import Reply, gather, pickled

Result = dict[str, float]
_BACKENDS = "thread", "process"
_Weights = tuple[dict[str, object] | None, Row | None]


class _Player:
    """An env, and a policy that nothing else uses."""

    def __init__(
        self, env: EnvSource, policy: Policy | None, factory: Callable[[EnvBase], Policy] | None, max_steps: int | None
    ) -> None:
        self.env = Setup(max_steps).make_env(env, None, None)
        self.close, self._loop = self.env.close, Rollout(self.env, policy if factory is None else factory(self.env))

    def describe(self) -> None:
        pass

    def play(self, order: tuple[int, int, ExplorationType, dict[str, object] | None], arrays: Row | None) -> Reply:
        count, step, mode, others = order
        if others is not None:
            check_weights(weights := unpacked(others, arrays or {}), self._loop.policy)
            load_weights(self._loop.policy, weights)
        envs, episodes = self.env.batch_size.numel(), list[tuple[float, int]]()
        # Each env has its share. Taking the first to end would favour short episodes.
        left = np.array([len(range(index, count, envs)) for index in range(envs)])
        returns, lengths = np.zeros(envs), np.zeros(envs, int)

        def tally(row: Row, following: Row) -> bool:
            rewards = np.concatenate([following[key].reshape(envs, -1) for key in self.env.reward_keys], -1)
            returns[:], lengths[:] = returns + rewards.mean(-1), lengths + 1
            if "episode_reward" in following:
                returns[:] = following["episode_reward"].reshape(envs, -1).mean(-1)
            ended = following["done"].reshape(envs, -1).any(-1)
            counted = ended & (left > 0)
            episodes.extend(zip(returns[counted].tolist(), lengths[counted].tolist(), strict=True))
            left[counted] -= 1
            returns[ended] = lengths[ended] = 0
            return not left.any()

        self._loop.restart()
        with set_exploration_type(mode, thread_local=True):
            while left.any():
                self._loop.run(64, stop=tally)
        self.env.apply(
            lambda part: Compose(part.transform).dump(step=step) if isinstance(part, TransformedEnv) else None
        )
        return episodes, None


class Evaluator:
    """Plays `num_trajectories` episodes of up to `max_steps` in `env`, or the env that it makes, with a copy of
    `policy` or with `policy_factory(env)`, under `exploration_type`. The `backend` is a "thread" or a "process".

    A result has "reward", "reward_std", "episode_length", "num_episodes", "fps" and "step", after `log_prefix` and a
    slash. The reward is the env's "episode_reward" if it has one, and a team's is its agents' mean. `on_result` is
    given each result as a TensorDict, in the evaluator's thread, and any `VideoRecorder` is dumped.
    `weights` are a module's, a TensorDict or a state dict, and by default those that `policy` has at the call.
    `step` counts the evaluations unless it is given.
    """

    def __init__(
        self,
        env: EnvSource,
        policy: Policy | None = None,
        *,
        policy_factory: Callable[[EnvBase], Policy] | None = None,
        num_trajectories: int = 10,
        max_steps: int | None = None,
        log_prefix: str = "eval",
        exploration_type: ExplorationType = ExplorationType.DETERMINISTIC,
        on_result: Callable[[TensorDict], object] | None = None,
        backend: str = "thread",
    ) -> None:
        if (policy is None) == (policy_factory is None) or num_trajectories < 1:
            raise ValueError("An Evaluator needs either a policy or a policy_factory, and at least one trajectory.")
        if backend not in _BACKENDS:
            raise ValueError(f"Unknown backend {backend!r}. {suggest(backend, _BACKENDS)}")
        self._policy, self._count, self._mode = policy, num_trajectories, exploration_type
        self._prefix, self._on_result, self._steps = log_prefix, on_result, 0
        own = copy.deepcopy(policy) if isinstance(policy, nn.Module) else policy
        make = functools.partial(_Player, env, own, policy_factory, max_steps)
        self._player = make() if backend == "thread" else Process(pickled(make), 0, "The evaluator's worker", None)
        self._thread = ThreadPoolExecutor(1, "canter-evaluator")
        self._latest: Future[Result] | None = None

    def _submit(self, weights: Weights | None, step: int | None) -> "Future[Result]":
        source = self._policy if weights is None and isinstance(self._policy, nn.Module) else weights
        held: _Weights = (None, None) if source is None else packed(weights_of(source))
        if step is None:
            step, self._steps = self._steps, self._steps + 1
        return self._thread.submit(self._play, held, step)

    def _play(self, weights: _Weights, step: int) -> Result:
        order, player, start = (self._count, step, self._mode, weights[0]), self._player, time.perf_counter()
        if isinstance(player, Process):
            gather([player] if player.busy else [])  # It is still starting.
            player.send("play", order, weights[1])
        episodes, _ = gather([player])[0] if isinstance(player, Process) else player.play(order, weights[1])
        returns, lengths = zip(*episodes, strict=True)
        found: Mapping[str, float] = {
            "reward": statistics.fmean(returns),
            "reward_std": float(np.std(returns, ddof=len(returns) > 1)),
            "num_episodes": len(returns),
            "episode_length": statistics.fmean(lengths),
            "fps": sum(lengths) / (time.perf_counter() - start),
            "step": step,
        }
        result = {f"{self._prefix}/{name}": value for name, value in found.items()}
        if self._on_result is not None:
            self._on_result(TensorDict(result))
        return result

    def evaluate(self, weights: Weights | None = None, step: int | None = None) -> Result:
        """Evaluate `weights` at `step`, after whatever is under way, and wait for the result."""
        return self._submit(weights, step).result()

    @property
    def pending(self) -> bool:
        """Whether an evaluation that was triggered is still under way."""
        return self._latest is not None and not self._latest.done()

    def trigger_eval(self, weights: Weights | None = None, step: int | None = None) -> bool:
        """Start an evaluation of `weights` at `step`, unless one is pending. Returns whether it did."""
        if self.pending:
            return False
        self.poll()  # An error is raised, even where nobody asks for results.
        self._latest = self._submit(weights, step)
        return True

    def poll(self, timeout: float | None = 0) -> Result | None:
        """The triggered evaluation's result, once, if it comes within `timeout` seconds."""
        if self._latest is None or not wait([self._latest], timeout).done:
            return None
        latest, self._latest = self._latest, None
        return latest.result()

    def wait(self, timeout: float | None = None) -> Result | None:
        """`poll`, by default with no `timeout`."""
        return self.poll(timeout)

    def shutdown(self) -> None:
        """Finish what is under way, and close the env."""
        self._thread.shutdown()
        if isinstance(self._player, Process):
            Process.close_all([self._player], CLOSE_SECONDS)
        else:
            self._player.close()
        self.poll()
