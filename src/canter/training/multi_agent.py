"""PPO on groups of agents: a policy for each group, with a critic of its own or a central one (MAPPO)."""

import contextlib
import dataclasses
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict.nn import TensorDictSequential
from torch import Tensor

from canter.collectors import Collector
from canter.data.agent_transitions import TRAJ_IDS, AgentTransitions
from canter.data.keys import Leaves, inside, leaves_of
from canter.envs import EnvBase
from canter.envs.seeding import derive_seeds
from canter.errors import InputError
from canter.graphs.cpu import seal
from canter.modules import ValueOperator
from canter.modules.program import Draw, flatten, inputs_of
from canter.objectives import GAE, FlatAdam
from canter.training.agent import Agent
from canter.training.encoder import FEATURES, Encoder
from canter.training.group_agents import GroupAgents, episodes_in, group_policy, play, reward_of
from canter.training.group_sources import EDITOR, groups_in, make_scenes, member_of, reseed, tasks_in
from canter.training.networks import Policy, critic_for, make_network
from canter.training.on_policy import PPOTrainer, RewardScaler
from canter.training.task import Task
from canter.training.trainer import Report, Trainer
from canter.training.weights import learner_state, load_learner

_TEAM = "_team"


def team_view(own_team: Tensor, team: Tensor, present: Tensor, features: Tensor, most: int) -> Tensor:
    """For each agent, the features of the first `most` present members of its team, padded with zeros.

    `own_team` is [..., agents]. The others describe any group: [..., members] and [..., members, width].
    Returns [..., agents, most * width].
    """
    teams, order = torch.where(present, team, torch.iinfo(torch.int64).max).sort(stable=True)
    places = torch.searchsorted(teams, own_team.contiguous())[..., None] + torch.arange(most, device=team.device)
    within = places.clamp_max(team.shape[-1] - 1).flatten(-2)
    found = (places < team.shape[-1]) & (teams.gather(-1, within).view_as(places) == own_team[..., None])
    seen = features.take_along_dim(order.gather(-1, within)[..., None], -2).unflatten(-2, places.shape[-2:])
    return torch.where(found[..., None], seen, 0).flatten(-2)


class GroupLearner(PPOTrainer):
    """PPO's networks and update for one group. It has no env: it is handed its agents' transitions."""

    def __init__(self, task: Task, policy: Policy, team_width: int, settings: Any) -> None:
        Trainer.__init__(self, None, settings)
        self.task, self.policy = task, policy.to(self.device)
        if team_width:
            network = make_network(policy.encoder, 1, settings, last_gain=1.0, extra_inputs=team_width)
            self.critic = ValueOperator(network, [FEATURES, _TEAM]).to(self.device)
        else:
            self.critic = critic_for(policy, settings).to(self.device)
        self.loss = self.make_loss().to(self.device)  # type: ignore[assignment]
        self.gae = GAE(gamma=settings.gamma, lmbda=settings.gae_lambda, value_network=self.critic)
        limit = settings.max_grad_norm or None
        self.optimizer = FlatAdam(self.loss.parameters(), settings.lr, eps=1e-5, max_grad_norm=limit)
        self.reward_scaler = RewardScaler(settings.gamma).to(self.device)
        steps = flatten(policy.actor)
        drawn = [key for step in steps if isinstance(step, Draw) for key in (step.action, step.log_prob)]
        self.acted_with = [*(inputs_of(steps) or ()), *drawn]
        self._learnt_from = [*self.acted_with, *([_TEAM] if team_width else []), "advantage", "value_target"]
        self._update = self.captured_on_cpu(self.update)
        self._earned: dict[int, float] = {}

    def minibatches(self, samples: Leaves) -> Iterator[Leaves]:
        """Their sizes follow the agents' decisions. Filled up with rows that do not count, they need few graphs."""
        step = max(self.settings.batch_size // 8, 16)
        for minibatch in super().minibatches(samples):
            count = len(minibatch["advantage"])
            rows = torch.arange(-(-count // step) * step, device=self.device)
            padded = {key: column.index_select(0, rows.clamp_max(count - 1)) for key, column in minibatch.items()}
            yield {**padded, ("collector", "mask"): rows < count}

    def learn(self, transitions: Leaves) -> dict[str, float]:
        # As one long sequence, in which a trace stops wherever the agent or its episode changes.
        values = {key: column[None] for key, column in transitions.items()}
        numbers = values[TRAJ_IDS]
        stops = numbers != numbers.roll(-1, 1)
        stops[:, -1] = True
        values["next", "reward"], values["next", "done"] = reward_of(values), stops[..., None]
        metrics = self._learn(self._with_advantages(values))
        self.policy.encoder.observe(transitions)
        return metrics

    def finished(self, transitions: Leaves) -> list[float]:
        """The returns of the episodes that end among the transitions."""
        returns = []
        for number, rewards, ended in episodes_in(transitions):
            self._earned[number] = self._earned.get(number, 0.0) + sum(rewards)
            if ended:
                returns.append(self._earned.pop(number))
        return returns


class GroupTrainer(Trainer):
    """`steps` counts decisions. Returns are those of single agents."""

    def __init__(self, source: Any, settings: Any) -> None:
        super().__init__(source, settings)
        self.env = make_scenes(source, settings, settings.num_envs, settings.seed)
        groups = groups_in(self.env)
        tasks = tasks_in(self.env)
        policies = {name: PPOTrainer.make_policy(task, settings) for name, task in tasks.items()}
        # A Unity behaviour may have other numbers of slots in a resumed run, and the critic must still fit.
        fixed = source.startswith("pettingzoo:")
        self._seats = {
            name: min(group.size, settings.critic_agents) if fixed else settings.critic_agents
            for name, group in groups.items()
            if settings.central_critic
        }
        width = sum(seats * _vector_width(policies[name].encoder) for name, seats in self._seats.items())
        if settings.central_critic and not width:
            raise InputError("A central critic does not see other agents' images, and these agents see nothing else.")
        self.learners = {name: GroupLearner(tasks[name], policies[name], width, settings) for name in groups}
        self.policy = TensorDictSequential(
            *[group_policy(name, each.policy, each.task, each.acted_with) for name, each in self.learners.items()]
        )
        seal(self.policy)
        frames = settings.rollout_steps * settings.num_envs
        self.collector = Collector(
            self.env,
            self.policy,
            frames_per_batch=frames,
            storing_device=self.device,
        )
        self._pairing = AgentTransitions()

    def iterate(self) -> Report:
        remaining = 1 - self.steps / self.settings.steps
        with self.timing("collect"):
            try:
                batch: Any = self.collector.next()
            except ValueError:  # Unity is never sent a NaN action. Name the observation that led to it.
                self.check_finite(self.collector.current_row)
                raise
            values = leaves_of(batch)
            self.steps += max(1, sum(int(values[name, "mask"].sum()) for name in self.learners))
            self.check_finite({key: value for key, value in values.items() if key[0] == "next"})
        with self.timing("advantage"):
            if self._seats:
                self._add_teams(values, ())
                self._add_teams(values, ("next",))
            paired = self._pairing.pair(values, list(self.learners), tuple(batch.batch_size))
        reported: dict[str, float] = getattr(self.env, "statistics", dict)()
        report = Report({f"stats/{name}": value for name, value in reported.items()})
        with self.timing("update"):
            for name, learner in self.learners.items():
                if not len(paired[name][TRAJ_IDS]):
                    continue
                if self.settings.anneal:
                    learner.anneal(remaining)
                learner.steps, returns = self.steps, learner.finished(paired[name])
                metrics = learner.learn(paired[name])
                if len(self.learners) > 1:
                    metrics.update({"return": statistics.fmean(returns)} if returns else {})
                    metrics = {f"{name}/{metric}": value for metric, value in metrics.items()}
                report.metrics.update(metrics)
                report.returns += returns
        return report

    @torch.no_grad()
    def _add_teams(self, values: Leaves, place: tuple[str, ...]) -> None:
        """A team is the agents, of any group, that share a Unity group id. Those without one form a team too."""
        members = {}
        for name, learner in self.learners.items():
            group = inside(values, (*place, name))
            # In PettingZoo, an agent is in a step's observations if it goes on or has just ended.
            present = group.get("present", group["mask"] | group["done"][..., 0] if place else group["mask"])
            team = group.get("group_id", torch.zeros_like(present, dtype=torch.int64))
            encoder = learner.policy.encoder
            members[name] = team, present, encoder.encode(group)[..., encoder.width - _vector_width(encoder) :].float()
        for name, (own_team, *_) in members.items():
            views = [team_view(own_team, *members[other], seats) for other, seats in self._seats.items()]
            values[(*place, name, _TEAM)] = torch.cat(views, -1)

    def evaluate(self, episodes: int, seed: int) -> list[float]:
        if self.source != EDITOR:
            tasks = {name: learner.task for name, learner in self.learners.items()}
            # On free ports, since training's players keep theirs.
            settings = dataclasses.replace(self.settings, port=0) if hasattr(self.settings, "port") else self.settings
            return _play_anew(self.source, settings, tasks, self.policy, episodes, seed)
        self.collector.reset()  # There is only one Editor, so training starts new episodes afterwards.
        return play(self.env, self.policy, list(self.learners), episodes, seed, self.settings.eval_max_steps)

    def state_dict(self) -> dict[str, Any]:
        groups = {
            name: {"task": learner.task.state(), **learner_state(learner.weights(), learner.optimizer)}
            for name, learner in self.learners.items()
        }
        return {"groups": groups, "group_map": getattr(member_of(self.env), "group_map", {})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _check_fit({name: Task.from_state(saved["task"]) for name, saved in state["groups"].items()}, self.env)
        for name, saved in state["groups"].items():
            learner, misfit = self.learners[name], f"The checkpoint's group {name!r} does not fit config.toml"
            load_learner(learner.weights(), learner.optimizer, saved["weights"], saved["optimizer"], misfit)
        # A simulator's state is not saved, so a resumed run starts new episodes, from seeds of its own.
        reseed(self.env, self.source, derive_seeds(self.settings.seed, 1, self.steps)[0])

    def close(self) -> None:
        if hasattr(self, "env"):
            self.env.close()

    @classmethod
    def load_agent(cls, settings: Any, state: dict[str, Any], checkpoint: Path) -> GroupAgents:
        agents: dict[str, Agent] = {
            name: PPOTrainer.load_agent(settings, saved, checkpoint) for name, saved in state["groups"].items()
        }
        return GroupAgents(agents, state["group_map"])

    @classmethod
    def evaluate_saved(
        cls, source: Any, settings: Any, state: dict[str, Any], checkpoint: Path, episodes: int, seed: int
    ) -> list[float]:
        agents = cls.load_agent(settings, state, checkpoint)
        tasks = {name: agent.task for name, agent in agents.items()}
        return _play_anew(source, settings, tasks, agents.policy, episodes, seed)


def _play_anew(
    source: Any, settings: Any, tasks: dict[str, Task], policy: Any, episodes: int, seed: int
) -> list[float]:
    count = 1 if str(source).startswith("unity:") else min(settings.num_envs, episodes)
    with contextlib.closing(make_scenes(source, settings, count, seed)) as env:
        _check_fit(tasks, env)
        return play(env, policy, list(tasks), episodes, seed, settings.eval_max_steps)


def _vector_width(encoder: Encoder) -> int:
    """How many features follow the images."""
    return encoder.width - sum(image.size for image in encoder.images)


def _check_fit(tasks: dict[str, Task], env: EnvBase) -> None:
    found = tasks_in(env)
    if found.keys() != tasks.keys():
        raise InputError(f"The env does not fit the run: its groups were {list(tasks)} and are now {list(found)}.")
    for name, task in tasks.items():
        task.check_same(found[name])
