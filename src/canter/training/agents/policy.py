"""A policy, in named parts.

Observations go in and actions come out by position. Between them, and in the batches that learners are handed, every
name is Canter's own, so none can meet a name of the user's.
"""

from collections.abc import Sequence

import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn

from canter.data.keys import Key, Leaves, as_keys, inside, under
from canter.modules.program import BatchShape, flatten, run
from canter.training.agents.decoders import Decoder
from canter.training.agents.encoder import FEATURES, Encoder
from canter.training.agents.memory import CRITIC_FEATURES, HIDDEN, NEXT_STATE, STATE, Memory
from canter.training.agents.task import Task

PRIVILEGED = "_privileged"  # The features of what only the critics see.


class _Parts(nn.Module):
    def __init__(
        self,
        encoder: Encoder,
        memory: Memory | None,
        actor: TensorDictModuleBase,
        exploration: TensorDictModule | None,
        decoder: Decoder,
        carried: list[Key],
        written: list[Key],
    ) -> None:
        super().__init__()
        self.encoder, self.memory, self.actor, self.exploration = encoder, memory or nn.Identity(), actor, exploration
        self.decoder, self._carried, self._written = decoder, carried, written
        self._steps = [step for part in (actor, exploration) if part is not None for step in flatten(part)]

    def inputs(self, observations: Sequence[Tensor], state: Tensor | None = None) -> Leaves:
        features = self.encoder(*observations)
        found = self.memory(features, state) if isinstance(self.memory, Memory) else {FEATURES: self.memory(features)}
        return {**found, **self.decoder.masks(observations)}

    def forward(self, *leaves: Tensor | None) -> tuple[Tensor, ...]:
        count = len(leaves) - len(self._carried)
        values: Leaves = {key: x for key, x in zip(self._carried, leaves[count:], strict=True) if x is not None}
        values.update(self.inputs([leaf for leaf in leaves[:count] if leaf is not None], values.get(STATE)))
        run(self._steps, values, BatchShape(values[FEATURES].shape[:-1]))
        if isinstance(self.memory, Memory):
            taken = self.decoder.embed(*[values[key] for key in self.decoder.draws])
            values[NEXT_STATE] = self.memory.joined(values[HIDDEN], taken)
        return *self.decoder(*[values[key] for key in self.decoder.draws]), *[values[key] for key in self._written]


class Policy(TensorDictModule):
    """From the env's observations to its actions, and to what else a learner or a user wants of each step.

    The `encoder` makes features of the observations, which pass through `memory`. The `actor` draws from those,
    `exploration` perturbs its draws, and the `decoder` puts them in the env's terms. `stored` says where a row has each
    further output: under its own name, unless the env has taken that. Policies of one `kind` can swap weights.

    With a memory it reads "recurrent_state", or zeros if there is none, and writes the next under "next".
    Acting never uses `privileged`, which is the encoder of what only the critics see.
    """

    encoder: Encoder
    memory: nn.Module
    actor: TensorDictModuleBase
    exploration: TensorDictModule | None
    decoder: Decoder

    def __init__(
        self,
        task: Task,
        encoder: Encoder,
        actor: TensorDictModuleBase,
        decoder: Decoder,
        written: Sequence[str] = (),
        exploration: TensorDictModule | None = None,
        *,
        kind: str = "",
        memory: Memory | None = None,
    ) -> None:
        # What else exploration writes is its state, which it reads back on the next step.
        explored = as_keys(getattr(exploration, "out_keys", None))
        carried = [key for key in explored if key not in (*decoder.draws, *written)] + [STATE] * (memory is not None)
        stored: dict[Key, Key] = {key: task.free_name(str(key)) for key in (*written, *carried)}
        if memory is not None:
            stored[NEXT_STATE] = under("next", stored[STATE])
        parts = _Parts(encoder, memory, actor, exploration, decoder, carried, list(stored))
        reads = [*task.observation_specs, *[stored[key] for key in carried]]
        super().__init__(parts, reads, [*task.action_specs, *stored.values()])
        self.task, self.stored, self.kind = task, stored, kind
        self.privileged = encoder.like(task.privileged.seen, task.privileged.images) if task.privileged else None

    @property
    def device(self) -> torch.device:
        return self.encoder.scale.device

    @property
    def recurrent(self) -> Memory | None:
        return self.memory if isinstance(self.memory, Memory) else None

    @property
    def critic_features(self) -> str:
        """The key that critics read."""
        if self.privileged is not None:
            return PRIVILEGED
        return FEATURES if self.recurrent is None else CRITIC_FEATURES

    def inputs(self, batch: Leaves) -> Leaves:
        """What the actor and the critics read, from the observations of a learner's batch."""
        return self.module.inputs(
            [batch[key] for key in self.task.observation_keys], batch.get(STATE)
        ) | self._privileged_in(batch)

    def encoded(self, batch: Leaves) -> Leaves:
        """The same, but that the features have not passed through the memory."""
        seen = [batch[key] for key in self.task.observation_keys]
        return {FEATURES: self.encoder(*seen), **self.decoder.masks(seen), **self._privileged_in(batch)}

    def _privileged_in(self, batch: Leaves) -> Leaves:
        keys = self.task.privileged_keys
        return (
            {PRIVILEGED: self.privileged(*[batch[key] for key in keys])} if self.privileged and keys[0] in batch else {}
        )

    @property
    def normalized_keys(self) -> list[Key]:
        """What `observe` needs of a learner's batch, if it has anything to learn."""
        learns = any(encoder is not None and encoder.normalize for encoder in (self.encoder, self.privileged))
        return [*self.task.observation_keys, *self.task.privileged_keys] if learns else []

    def next_inputs(self, batch: Leaves) -> Leaves:
        """The same under "next", from the observations that followed."""
        return {("next", str(key)): value for key, value in self.inputs(inside(batch, "next")).items()}

    def draws(self, batch: Leaves) -> Leaves:
        """What the actor must draw for the env to receive the actions of a learner's batch."""
        found = self.decoder.encode([batch[key] for key in self.task.action_keys])
        return dict(zip(self.decoder.draws, found, strict=True))

    def observe(self, batch: Leaves) -> None:
        """Learn the statistics of the observations of a learner's batch."""
        self.encoder.observe(*[batch[key] for key in self.task.observation_keys])
        if self.privileged is not None:
            self.privileged.observe(*[batch[key] for key in self.task.privileged_keys])
