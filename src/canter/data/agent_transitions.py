"""From steps of a scene, in which only some agents act, to each agent's own transitions."""

import math
from dataclasses import dataclass, field

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter.data.columns import TRAJ_IDS
from canter.data.keys import Leaves, groups_of, inside, leaves_of, nest, under


class AgentTransitions:
    """Pairs each decision with that agent's next record, however many steps later it comes.

    Call it on consecutive [*envs, time] batches, or pass it to a collector as `postproc`. For each group,
    it returns a flat TensorDict of transitions, an agent's in order. ("collector", "traj_ids") numbers
    the agents' episodes as they start. A decision that is still unanswered comes with a later batch.
    """

    def __init__(self) -> None:
        self._groups: dict[str, _Waiting] = {}
        self._resets: Tensor | int = 0

    def __call__(self, batch: TensorDictBase) -> TensorDict:
        values = leaves_of(batch)
        groups = [path[0] for path in groups_of(batch) if len(path) == 1 and (*path, "mask") in values]
        if not (groups and batch.ndim):
            raise ValueError('AgentTransitions needs a [*envs, time] batch with a group of agents that has a "mask".')
        paired = self.pair(values, groups, tuple(batch.batch_size))
        return TensorDict({name: nest(leaves, leaves[TRAJ_IDS].shape) for name, leaves in paired.items()}, [])

    def pair(self, values: Leaves, groups: list[str], size: tuple[int, ...]) -> dict[str, Leaves]:
        """A call without TensorDicts: from a batch of shape `size` as flat `values`, the leaves of each of `groups`."""
        shape = math.prod(size[:-1]), size[-1]
        # A reset of the scene abandons the decisions that were waiting.
        if TRAJ_IDS in values:
            scenes = values[TRAJ_IDS].reshape(shape)
        else:
            ended = values["next", "done"].reshape(shape).long()
            counted = self._resets + ended.cumsum(1)
            scenes, self._resets = counted - ended, counted[:, -1:]
        paired = {}
        for name in groups:
            root, following = (
                {key: v.reshape(*shape, *v.shape[len(size) :]) for key, v in part.items() if isinstance(v, Tensor)}
                for part in (inside(values, name), inside(values, ("next", name)))
            )
            paired[name] = self._groups.setdefault(name, _Waiting()).pair(root, following, scenes)
        return paired


@dataclass
class _Waiting:
    """A group's unanswered decisions, in order of slot. A slot is an index into [envs, agents]."""

    leaves: Leaves = field(default_factory=dict)
    slots: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    scenes: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    # For each slot: the episode under way, or -1, and the scene that it began in.
    episode: Tensor | None = None
    episode_scene: Tensor | None = None
    started: int = 0

    def pair(self, root: Leaves, following: Leaves, scenes: Tensor) -> Leaves:
        envs, steps, agents = root["mask"].shape
        device = scenes.device
        # When the next record comes, at or after each step. `steps` stands for "not in this batch".
        answered = (following["mask"] | following["done"][..., 0]).transpose(1, 2).flatten(0, 1)
        times = torch.where(answered, torch.arange(steps, device=device), steps)
        answer_time = times.flip(1).cummin(1).values.flip(1)

        env, agent, step = root["mask"].transpose(1, 2).nonzero(as_tuple=True)
        waiting = self.slots.to(device)
        slots, order = torch.cat([waiting, env * agents + agent]).sort(stable=True)
        asked = torch.cat([torch.zeros_like(waiting), step])[order]
        scene = torch.cat([self.scenes.to(device), scenes[env, step]])[order]
        decisions = {key: value[env, step, agent] for key, value in root.items() if key != "mask"}
        if len(waiting):
            decisions = {key: torch.cat([self.leaves[key], value])[order] for key, value in decisions.items()}

        at = answer_time[slots, asked]
        index = slots // agents, at.clamp_max(steps - 1), slots % agents
        # An agent that is asked again before it has an answer was reset in between.
        replaced = torch.zeros_like(slots, dtype=torch.bool)
        replaced[:-1] = (slots[1:] == slots[:-1]) & (asked[1:] <= at[:-1])
        alive = ~replaced & (scenes[index[:2]] == scene)
        whole, waits = alive & (at < steps), alive & (at == steps)
        ends = ~alive | whole & following["done"][..., 0][index]
        episodes = self._number(slots, asked, scene, ends, envs * agents)

        self.slots, self.scenes = slots[waits], scene[waits]
        self.leaves = {key: value[waits] for key, value in decisions.items()}
        found = tuple(part[whole] for part in index)
        return {
            **(decisions if whole.all() else {key: value[whole] for key, value in decisions.items()}),
            **{under("next", key): value[found] for key, value in following.items() if key != "mask"},
            TRAJ_IDS: episodes[whole],
        }

    def _number(self, slots: Tensor, asked: Tensor, scene: Tensor, ends: Tensor, count: int) -> Tensor:
        """Each decision's episode. They are in order of slot, then time."""
        if self.episode is None or self.episode_scene is None:
            self.episode, self.episode_scene = slots.new_full([count], -1), slots.new_zeros(count)
        first = slots != slots.roll(1)
        first[:1] = True
        carried = (self.episode[slots] >= 0) & (self.episode_scene[slots] == scene)
        starts = torch.where(first, ~carried, ends.roll(1) | (scene != scene.roll(1)))
        numbers = self.episode[slots]
        numbers[starts] = self.started + asked[starts].argsort(stable=True).argsort()
        self.started += int(starts.sum())
        positions = torch.arange(len(slots), device=slots.device)
        numbers = numbers[torch.where(first | starts, positions, 0).cummax(0).values]
        last = first.roll(-1)
        self.episode[slots[last]] = torch.where(ends, -1, numbers)[last]
        self.episode_scene[slots[last]] = scene[last]
        return numbers
