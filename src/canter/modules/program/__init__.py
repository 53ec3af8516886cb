"""Flattening `tensordict.nn` modules into steps, and running those on a plain dictionary of tensors."""

from canter.modules.program.flattening import borrowed_from, flatten, log_prob_key, shared_steps, wiring_of
from canter.modules.program.rows import RowPolicy, device_of, policy_steps, random_row_policy, row_policy
from canter.modules.program.steps import BatchShape, Call, Draw, Opaque, Step, inputs_of, networks_of, run
