"""Which parts of an observation the actor sees, and which the critics."""

from collections.abc import Sequence
from dataclasses import replace

from canter.envs.libs.spaces import Codec, Part
from canter.errors import InputError, suggest
from canter.training.agents.task import Task
from canter.training.settings.base import AgentSettings, DatasetSettings
from canter.training.settings.off_policy import DQNSettings
from canter.training.settings.on_policy import PQNSettings


def _name(part: Part) -> str:
    return ".".join(map(str, part.path))


def _named(task: Task, names: Sequence[str], setting: str) -> list[Part]:
    """A name stands for a leaf, by its path with dots, or for all the leaves beneath it."""
    parts = task.seen.parts
    for name in names:
        if not any(f"{_name(part)}.".startswith(f"{name}.") for part in parts):
            known = [_name(part) for part in parts if part.path]
            hint = suggest(name, known) or (f"It has {', '.join(known)}." if known else "It is a single array.")
            raise InputError(f"{setting} names {name!r}, which the observation does not have. {hint}")
    return [part for part in parts if f"{_name(part)}.".startswith(tuple(f"{name}." for name in names))]


def with_roles(task: Task, settings: AgentSettings) -> Task:
    """The actor's task, with the critics' as its `privileged` one if they see something else."""
    groups = {part.path[0] for part in task.seen.parts if part.path}
    own = [name for name in ("policy", "actor") if name in groups][:1] if "critic" in groups else []
    actor, critic = settings.actor_keys or own, settings.critic_keys or ["critic"] * bool(own)
    if not (actor or critic):
        return task
    acting = _named(task, actor, "actor_keys") if actor else task.seen.parts
    judging = _named(task, critic, "critic_keys") if critic else acting
    keys = [part.key for part in acting]
    privileged = None
    if [part.key for part in judging] != keys and not isinstance(settings, DatasetSettings | DQNSettings | PQNSettings):
        if vars(settings).get("her"):
            raise InputError("her changes the goals that the actor sees, so the critics must see the same.")
        privileged = _of_parts(replace(task, masks=[], apart=None), judging)
    kept = [part for part in task.observations.parts if part.key in (*keys, *task.masks)]
    return replace(_of_parts(task, kept), privileged=privileged)


def _of_parts(task: Task, parts: list[Part]) -> Task:
    images = {part.key: task.images[part.key] for part in parts if part.key in task.images}
    return replace(task, observations=Codec(parts), images=images, is_part=True)
