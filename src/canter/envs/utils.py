"""The helpers that TorchRL keeps in `envs.utils`."""

from tensordict.nn import InteractionType as ExplorationType
from tensordict.nn import set_interaction_type as set_exploration_type
from tensordict.nn.probabilistic import interaction_type as exploration_type

from canter.envs.check import check_env_specs
from canter.envs.mdp import step_mdp

__all__ = ["ExplorationType", "check_env_specs", "exploration_type", "set_exploration_type", "step_mdp"]
