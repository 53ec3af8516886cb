"""A run's envs, when each has one agent: collecting from them, evaluating in copies, and their saved state."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch

from canter.collectors import Collector
from canter.data.columns import Row
from canter.data.files import State
from canter.data.keys import Leaves
from canter.envs import EnvBase, SerialEnv
from canter.envs.libs.simulator import is_simulator
from canter.envs.seeding import derive_seeds, keeping_generators
from canter.errors import InputError, one_line
from canter.training.agents.policy import Policy
from canter.training.agents.roles import with_roles
from canter.training.agents.task import DONE, Task
from canter.training.loop.base import ALONE
from canter.training.loop.checks import StepCheck, check_one_reward
from canter.training.loop.episodes import Episode, EpisodeTracker
from canter.training.loop.evaluation import play
from canter.training.settings.base import AgentSettings, DatasetSettings, refuse
from canter.training.settings.off_policy import OffPolicySettings
from canter.training.settings.on_policy import RolloutSettings
from canter.training.sources.envs import (
    EnvSource,
    evaluated_in,
    gives_one_env,
    make_batch,
    make_env,
    repeatable,
    simulator_in,
)
from canter.training.sources.pool import Pool
from canter.training.sources.recipe import Recipe, env_device
from canter.training.sources.survey import say_text_is_left_out, with_images

_EVAL_ENVS = 20


@dataclass
class Experience:
    """What a round of collecting gave. `batches` and `episodes` are by the names of the groups."""

    steps: int
    batches: dict[str, Leaves]
    episodes: dict[str, list[Episode]]
    metrics: dict[str, float] = field(default_factory=dict)


def on_device(batch: Row, device: torch.device) -> Leaves:
    return {key: torch.as_tensor(column).to(device) for key, column in batch.items()}


class Envs:
    """A resumed run has its `task` already."""

    def __init__(
        self, source: EnvSource, settings: AgentSettings, count: int, stack: contextlib.ExitStack, task: Task | None
    ) -> None:
        self.source, self.settings, self._stack = repeatable(source), settings, stack
        self._recipe, apart = Recipe.of(settings), None if task is None else task.apart is not None
        # Such an env only lends its spaces. It may have no simulator, or be a robot.
        is_idle = isinstance(settings, DatasetSettings) and not settings.eval_episodes
        placed = dataclasses.replace(self._recipe, device=env_device(settings))
        make = partial(make_batch, self.source, mask_apart=bool(apart) if is_idle else apart, recipe=placed)
        if simulator_in(source) or is_simulator(source):
            refuse(settings, ("workers", "ray"), "a simulator on tensors, which takes neither workers nor ray")
        self.pool = Pool(make, count, settings)
        if not simulator_in(source):  # That is the user's to close.
            stack.callback(self.pool.close)
        env, remote = self.pool.env, bool(settings.workers or settings.ray)
        check_one_reward(env)
        if remote and simulator_in(env):
            raise InputError(
                "A simulator on tensors is one batch in this process, so it takes neither workers nor ray."
            )
        self._check_own_envs()
        if task is None:
            self._check_count(count)
            say_text_is_left_out(env)
            (found := Task.of(env)).action_masks()
            task = found if is_idle else with_images({ALONE: found}, env, partial(make, 1) if remote else None)[ALONE]
            task = with_roles(task, settings)
        task.check_same(Task.of(env))
        self.task, self.reward_key = task, env.reward_key
        self.tasks, self._keys = {ALONE: task}, task.transition_keys(self.reward_key)
        self.check = StepCheck(task, self.reward_key)
        if simulator_in(env) and settings.eval_env_kwargs and not settings.eval_env:
            raise InputError("eval_env_kwargs would need a second simulator. This one is evaluated in as it is.")
        if settings.eval_env or settings.eval_env_kwargs:  # Before training, not after it.
            learnt = self.pool.state_dict()
            with keeping_generators(), playing(*evaluated_in(self.source, settings), 1, task, learnt):
                pass

    def _check_count(self, count: int) -> None:
        settings, size, each = self.settings, self.pool.size, self.pool.env.batch_size.numel()
        if size == count or not isinstance(settings, RolloutSettings | OffPolicySettings):
            return
        usual = math.ceil(type(settings).num_envs / settings.learners)
        if isinstance(self.pool.env, SerialEnv) and each == math.ceil(count / max(settings.workers, 1)):
            cause = "Workers have equally many envs"
        elif simulator_in(self.pool.env) and count == usual:
            return
        elif count in (each, usual):
            cause = f"The env is a batch of {each}"
        else:
            raise InputError(
                f"num_envs is {count}, but the env is a batch of {each} already. "
                "Leave num_envs out, or pass a function that makes a single env."
            )
        warnings.warn(f"{cause}, so num_envs is {size}, not {count}.", stacklevel=2)

    def _check_own_envs(self) -> None:
        """One env may serve a final evaluation too, if it is a batch or plays one episode. Anything else needs more."""
        settings, lone = self.settings, self.pool.size == 1
        needs_more = settings.workers > 1 or settings.eval_every or (lone and settings.eval_episodes > 1)
        if needs_more and gives_one_env(self.source, self.pool.env, self._recipe):
            raise InputError(
                "The function returns the same env each time, and workers and evaluation need their own. "
                "Each call must make a new one. To train on copies, pass the env itself."
            )

    def open_one(self) -> EnvBase:
        """Envs like the run's that are open in this process."""
        if not (self.settings.workers or self.settings.ray):
            return self.pool.env
        with keeping_generators():
            return self._stack.enter_context(contextlib.closing(make_env(self.source, self._recipe)))

    def start(self, policies: Mapping[str, Policy], steps: int, random_frames: int = 0) -> None:
        """Get ready to collect `steps` steps of each env at a time."""
        self._policy = policies[ALONE]
        self.pool.start(self._policy, steps, random_frames)
        self._seed(0)

    def _seed(self, steps: int) -> None:
        self.pool.seed(derive_seeds(self.settings.seed, 1, steps)[0])
        self._episodes = EpisodeTracker(self.pool.env, self.settings.info_keys)

    def next_batch(self, steps: int) -> tuple[Row, list[Episode]]:
        """The batch that follows `steps` steps, [envs, time, ...], and the episodes that ended in it."""
        self.pool.collector.update_policy_weights_()
        columns = self.pool.collector.next_columns()
        episodes = self.account_for(columns, steps + math.prod(columns[DONE].shape))
        return {key: columns[at] for key, at in (self._keys | self._policy.stored).items()}, episodes

    def account_for(self, columns: Row, steps: int) -> list[Episode]:
        self.check(columns, steps)
        return self._episodes.finished(columns)

    def collect(self, steps: int) -> Experience:
        batch, episodes = self.next_batch(steps)
        return Experience(
            math.prod(batch[DONE].shape), {ALONE: on_device(batch, self._policy.device)}, {ALONE: episodes}
        )

    @property
    def evaluates_here(self) -> bool:
        """Whether evaluation takes the training envs, and so cuts their episodes short."""
        return simulator_in(self.pool.env) is not None and not self.settings.eval_env

    def evaluate(self, policies: Mapping[str, Policy], episodes: int, seed: int) -> list[Episode]:
        if self.evaluates_here:
            return self._play_here(policies[ALONE], episodes, seed)
        source, settings = evaluated_in(self.source, self.settings)
        return play_anew(source, settings, policies[ALONE], self.pool.state_dict(), episodes, seed)

    def _play_here(self, policy: Policy, episodes: int, seed: int) -> list[Episode]:
        """There is only one simulator, so training starts new episodes afterwards."""
        settings = self.settings
        try:
            return play(self.pool.env, policy, episodes, seed, settings.eval_max_steps, settings.info_keys)
        finally:
            if isinstance(collector := getattr(self.pool, "collector", None), Collector):
                collector.reset()
                self._seed(collector.counters()["frames"])

    def take_over(self, learnt: State) -> bool:
        """Start from what another run's envs had learnt. Returns whether these learn anything."""
        if learns := any(self.pool.state_dict().values()):
            _restore(self.pool, learnt)
        return learns

    def state_dict(self) -> State:
        return {"task": self.task.state(), "env": self.pool.state_dict()}

    def load_state_dict(self, state: State, steps: int) -> None:
        _restore(self.pool, state["env"])
        self._seed(steps)


def _restore(envs: Pool | EnvBase, learnt: State) -> None:
    try:
        envs.load_state_dict(learnt)
    except (KeyError, RuntimeError, ValueError) as error:
        raise InputError(f"The env does not fit the checkpoint: {one_line(error)}") from error


@contextlib.contextmanager
def playing(source: EnvSource, settings: AgentSettings, count: int, task: Task, learnt: State) -> Iterator[EnvBase]:
    """New envs for a trained policy, checked against its task. `learnt` is the training envs' state dict."""
    env = make_batch(source, count, task.apart is not None, recipe=Recipe.of(settings))
    with contextlib.nullcontext() if simulator_in(source) else contextlib.closing(env):
        task.check_same(Task.of(env), playing=True)
        if any(learnt.values()):
            _restore(env, learnt)
        yield env


def play_anew(
    source: EnvSource, settings: AgentSettings, policy: Policy, learnt: State, episodes: int, seed: int
) -> list[Episode]:
    # No more envs than training had, so that each can take over one's normaliser.
    count = min(episodes, _EVAL_ENVS, len(learnt) if any(learnt.values()) else _EVAL_ENVS)
    with playing(source, settings, count, policy.task, learnt) as env:
        return play(env, policy, episodes, seed, settings.eval_max_steps, settings.info_keys)
