"""A run's envs, when they hold groups of agents: a batch of single agents' transitions for each group."""

import contextlib
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from canter.collectors import Collector
from canter.data.agent_transitions import TRAJ_IDS, AgentTransitions
from canter.data.columns import has_objects
from canter.data.files import State
from canter.data.keys import Key, Leaves, inside, under
from canter.envs import EnvBase, UnityMLAgentsEnv
from canter.envs.libs.infos import INFO
from canter.envs.seeding import derive_seeds, keeping_generators
from canter.errors import InputError
from canter.training.agents.groups import for_groups
from canter.training.agents.networks import TEAM
from canter.training.agents.policy import Policy
from canter.training.agents.task import DONE, REWARD, Task
from canter.training.loop.base import check_finite
from canter.training.loop.envs import Experience, on_device
from canter.training.loop.episodes import LENGTH, RETURN, Episode
from canter.training.loop.evaluation import episodes_in, play_groups, reward_of
from canter.training.settings.base import changed, portable, refuse
from canter.training.settings.multi_agent import GroupPPOSettings, UnitySettings
from canter.training.sources.envs import EnvSource, evaluated_in, repeatable
from canter.training.sources.pool import Pool
from canter.training.sources.recipe import env_device
from canter.training.sources.scenes import EDITOR, make_scenes, member_of, tasks_in
from canter.training.sources.survey import say_text_is_left_out, with_images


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


class Groups:
    """Its steps are decisions, and its returns those of single agents. A resumed run has its `tasks` already."""

    def __init__(
        self, source: EnvSource, settings: GroupPPOSettings, stack: contextlib.ExitStack, tasks: dict[str, Task]
    ) -> None:
        refuse(settings, ("actor_keys", "critic_keys"), "groups of agents")
        self.source, self.settings = repeatable(source), settings
        if (settings.workers or settings.ray or settings.learners > 1) and (
            source == EDITOR or (isinstance(settings, UnitySettings) and settings.port)
        ):
            raise InputError(
                "Each worker and learner starts Unity players of its own, so it takes neither the Editor nor a port."
            )
        make = partial(make_scenes, self.source, portable(settings), seed=settings.seed, device=env_device(settings))
        self.pool = stack.enter_context(contextlib.closing(Pool(make, settings.num_envs, settings)))
        self.tasks = tasks or tasks_in(self.pool.env)
        _check_fit(self.tasks, self.pool.env)
        elsewhere = settings.eval_env or settings.eval_env_kwargs
        if elsewhere and not isinstance(settings, UnitySettings):  # Before training, not after it.
            with keeping_generators(), contextlib.closing(make_scenes(*evaluated_in(source, settings), 1, 0)) as other:
                _check_fit(self.tasks, other)
        if not tasks and not isinstance(settings, UnitySettings):  # Unity's bytes are a camera's.
            say_text_is_left_out(self.pool.env)
            remote = settings.workers or settings.ray
            self.tasks = with_images(self.tasks, self.pool.env, partial(make, 1) if remote else None)
            if not remote:
                self.pool.env._set_seed(settings.seed)
        # A Unity behaviour may have other numbers of slots in a resumed run, and the critic must still fit.
        self._seats = {
            name: settings.critic_agents
            if isinstance(settings, UnitySettings)
            else min(group.size, settings.critic_agents)
            for name, group in member_of(self.pool.env).group_layouts.items()
            if settings.central_critic
        }
        self._pairing = AgentTransitions()
        self._under_way: dict[tuple[str, int], Episode] = {}

    def team_width(self, policies: Mapping[str, Policy]) -> int:
        """How many features of its team each agent's critic sees."""
        width = sum(seats * policies[name].encoder.vector_width for name, seats in self._seats.items())
        if self._seats and not width:
            raise InputError("A central critic does not see other agents' images, and these agents see nothing else.")
        return width

    def start(self, policies: Mapping[str, Policy], steps: int) -> None:
        self._policies, self._device = policies, next(iter(policies.values())).device
        self.pool.start(for_groups(policies), steps)
        if not isinstance(self.pool.collector, Collector):  # Or every worker's scenes would start alike.
            self.pool.seed(self.settings.seed)

    def collect(self, steps: int) -> Experience:
        collector, env = self.pool.collector, self.pool.env
        collector.update_policy_weights_()
        try:
            columns = collector.next_columns()
        except ValueError:  # Unity is never sent a NaN action. Name the observation that led to it.
            check_finite(collector.current_row if isinstance(collector, Collector) else {}, steps)
            raise
        decisions = max(1, sum(int(columns[name, "mask"].sum()) for name in self.tasks))
        check_finite(
            {key: column for key, column in columns.items() if key[0] == "next" and INFO[0] not in key},
            steps + decisions,
        )
        values = on_device({key: column for key, column in columns.items() if not has_objects(column)}, self._device)
        for place in [(), ("next",)] if self._seats else ():
            self._add_teams(values, place)
        paired = self._pairing.pair(values, list(self.tasks), columns[DONE].shape[:2])
        paired = {name: transitions for name, transitions in paired.items() if len(transitions[TRAJ_IDS])}
        reported = env.statistics() if isinstance(env, UnityMLAgentsEnv) and isinstance(collector, Collector) else {}
        return Experience(
            decisions,
            {name: self._as_batch(name, transitions) for name, transitions in paired.items()},
            {name: self._finished(name, transitions) for name, transitions in paired.items()},
            {f"stats/{name}": value for name, value in reported.items()},
        )

    @torch.no_grad()
    def _add_teams(self, values: Leaves, place: tuple[str, ...]) -> None:
        """A team is the agents, of any group, that share a Unity group id. Those without one form a team too."""
        members = {}
        for name, policy in self._policies.items():
            group = inside(values, (*place, name))
            # In PettingZoo, an agent is in a step's observations if it goes on or has just ended.
            present = group.get("present", group["mask"] | group["done"][..., 0] if place else group["mask"])
            team = group.get("group_id", torch.zeros_like(present, dtype=torch.int64))
            features = policy.encoder(*[group[key] for key in policy.task.observation_specs])
            members[name] = team, present, features[..., policy.encoder.width - policy.encoder.vector_width :].float()
        for name, (own_team, *_) in members.items():
            views = [team_view(own_team, *members[other], seats) for other, seats in self._seats.items()]
            values[(*place, name, self.tasks[name].free_name(TEAM))] = torch.cat(views, -1)

    def _as_batch(self, name: str, transitions: Leaves) -> Leaves:
        """One long sequence, in which a trace stops wherever the agent or its episode changes."""
        policy, numbers = self._policies[name], transitions[TRAJ_IDS]
        keys: dict[Key, Key] = policy.task.transition_keys() | policy.stored
        if self._seats:
            keys |= {TEAM: (team := policy.task.free_name(TEAM)), ("next", TEAM): under("next", team)}
        stops = numbers != numbers.roll(-1)
        stops[-1] = True
        batch = {key: transitions[at] for key, at in keys.items()} | {
            REWARD: reward_of(transitions),
            DONE: stops[:, None],
        }
        return {key: column[None] for key, column in batch.items()}

    def _finished(self, name: str, transitions: Leaves) -> list[Episode]:
        """The episodes that end among the transitions."""
        episodes = []
        for number, rewards, told in episodes_in(transitions):
            episode = self._under_way.setdefault((name, number), {RETURN: 0.0, LENGTH: 0})
            episode[RETURN] += sum(rewards)
            episode[LENGTH] += len(rewards)
            if told is not None:
                episodes.append(self._under_way.pop((name, number)) | told)
        return episodes

    def evaluate(self, policies: Mapping[str, Policy], episodes: int, seed: int) -> list[Episode]:
        (source, settings), collector = evaluated_in(self.source, self.settings), self.pool.collector
        if source == self.source == EDITOR and isinstance(collector, Collector):
            collector.reset()  # There is only one Editor, so training starts new episodes afterwards.
            return play_groups(
                self.pool.env, for_groups(policies), list(policies), episodes, seed, settings.eval_max_steps
            )
        if isinstance(settings, UnitySettings):  # On free ports, since training's players keep theirs.
            settings = changed(settings, {"port": 0})
        return play_scenes(source, settings, policies, episodes, seed)

    def state_dict(self) -> State:
        groups = {name: {"task": task.state()} for name, task in self.tasks.items()}
        return {"groups": groups, "group_map": getattr(member_of(self.pool.env), "group_map", {})}

    def load_state_dict(self, state: State, steps: int) -> None:
        if self.source != EDITOR:  # Its seed is fixed once it has connected.
            self.pool.seed(derive_seeds(self.settings.seed, 1, steps)[0])


def play_scenes(
    source: EnvSource, settings: GroupPPOSettings, policies: Mapping[str, Policy], episodes: int, seed: int
) -> list[Episode]:
    count = 1 if isinstance(settings, UnitySettings) else min(settings.num_envs, episodes)
    with contextlib.closing(make_scenes(source, settings, count, seed)) as env:
        _check_fit({name: policy.task for name, policy in policies.items()}, env)
        return play_groups(env, for_groups(policies), list(policies), episodes, seed, settings.eval_max_steps)


def _check_fit(tasks: dict[str, Task], env: EnvBase) -> None:
    found = tasks_in(env)
    if found.keys() != tasks.keys():
        raise InputError(f"The env does not fit the run: its groups were {list(tasks)} and are now {list(found)}.")
    for name, task in tasks.items():
        task.check_same(found[name])
