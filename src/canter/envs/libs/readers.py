"""TorchRL's hooks between a Gymnasium env's values and a TensorDict's."""

from collections.abc import Mapping

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter.data.columns import Row, to_array, to_leaf, to_row
from canter.data.keys import Key, as_key, nest
from canter.envs.base import ArrayEnv
from canter.envs.libs.spaces import Codec, Index
from canter.envs.spec_set import blank_row

READERS = "read_action", "read_obs", "read_reward", "read_done"


class Readers(ArrayEnv):
    """A single env calls its `read_*` methods at each step if any is overridden, and else does without them."""

    observation_codec: Codec
    action_codec: Codec

    def read_action(self, action: Tensor | TensorDictBase) -> object:
        """What the simulator is given for `action`."""
        row = to_row(action) if isinstance(action, TensorDictBase) else {self.action_key: to_array(action)}
        return self.action_codec.read(row, ...)

    def read_obs(self, observations: object) -> Mapping[Key, Tensor]:
        """Entries, by key, from the simulator's `observations`."""
        out = blank_row({part.key: self.row_layout.after_reset[part.key] for part in self.observation_codec.parts})
        self.observation_codec.write(observations, out, ..., True)
        return {key: to_leaf(value) for key, value in out.items()}

    def read_reward(self, reward: float) -> Tensor:
        """The entry for the simulator's `reward`."""
        return torch.as_tensor(reward, dtype=self.row_layout.specs["reward"]["reward"].dtype).reshape(1)

    def read_done(
        self, terminated: bool | None = None, truncated: bool | None = None, done: bool | None = None
    ) -> tuple[bool, bool, bool, bool]:
        """The flags `terminated`, `truncated` and `done`, and once more whether the episode has ended."""
        ended = bool(terminated or truncated or done)
        return bool(terminated), bool(truncated), ended, ended

    def _action_read(self, row: Row, index: Index) -> object:
        parts = {key: to_leaf(np.array(row[key][index])) for key in self.action_keys}
        return self.read_action(nest(parts, ()) if len(parts) > 1 else parts.popitem()[1])

    def _write_read(self, observation: object, out: Row, index: Index) -> None:
        read = self.read_obs(observation)
        entries = read if isinstance(read, TensorDictBase) else TensorDict(dict(read))
        for key, value in to_row(entries).items():
            if as_key(key) not in out:
                raise KeyError(f"read_obs gave {key!r}, which is not in the observation_spec.")
            out[key][index] = value
