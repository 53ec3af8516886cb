"""A trained policy as one file that runs without Canter."""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from canter.data.files import replacing
from canter.data.keys import path_of
from canter.data.specs import OneHot
from canter.envs import ExplorationType, set_exploration_type
from canter.envs.libs.spaces import Part
from canter.errors import InputError, require
from canter.modules.program import BatchShape, flatten, run
from canter.training.agents.agent import Agent
from canter.training.agents.custom import CustomEncoder
from canter.training.agents.memory import NEXT_STATE, STATE
from canter.training.runs.folder import check_new_file


class _Deterministic(nn.Module):
    """From a batch of the env's observations to its actions: a tensor for each leaf, and then any memory's state."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.policy, self.task = copy.deepcopy(agent.policy), agent.task
        self.normalizer = None if agent.normalizer is None or agent.normalizer.obstacle else agent.normalizer
        # The normaliser of a policy that sees only images is empty, and torch cannot save empty tensors.
        for module in self.policy.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                if not buffer.numel():
                    setattr(module, name, None)

    def forward(self, *leaves: Tensor) -> Tensor | tuple[Tensor, ...]:
        if self.normalizer is not None:
            leaves = (self.normalizer(leaves[0]), *leaves[1:])
        parts, stored = self.task.observations.parts, self.policy.stored
        values = {part.key: _entering(leaf, part) for leaf, part in zip(leaves[: len(parts)], parts, strict=True)}
        if STATE in stored:
            values[stored[STATE]] = leaves[-1]
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            run(flatten(self.policy), values, BatchShape(leaves[0].shape[:1]))
        actions = tuple(_leaving(values[part.key], part) for part in self.task.actions.parts)
        actions += (values[stored[NEXT_STATE]],) if STATE in stored else ()
        return actions[0] if len(actions) == 1 else actions


def _entering(leaf: Tensor, part: Part) -> Tensor:
    leaf = leaf.to(torch.int64 if isinstance(part.spec, OneHot) else part.spec.dtype)
    if part.start is not None:
        leaf = leaf - torch.as_tensor(part.start)
    return (leaf[..., None] == torch.arange(part.spec.n)).long() if isinstance(part.spec, OneHot) else leaf


def _leaving(action: Tensor, part: Part) -> Tensor:
    if isinstance(part.spec, OneHot):
        action = action.long().argmax(-1)
    action = action if part.start is None else action + torch.as_tensor(part.start)
    return action.to(getattr(torch, part.dtype or "int64"))  # The space's dtype may not be the spec's.


def _names(parts: list[Part]) -> list[str]:
    return [".".join(path_of(part.key)) for part in parts]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn about their own internals, which a user can do nothing about."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextlib.contextmanager
def _blaming_encoder(agent: Agent) -> Iterator[None]:
    """Canter's own networks can all be traced, and a user's may not be."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or not any(isinstance(part, CustomEncoder) for part in agent.policy.modules()):
            raise
        told = str(error).strip().partition("\n")[0]
        raise InputError(
            "torch cannot export the encoder. It must not branch on a tensor's values, nor read the batch's size "
            f"with len(x) where x.shape[0] would do. ({type(error).__name__}: {told:.200})"
        ) from error


def export(agent: object, path: Path, group: str | None = None) -> tuple[list[str], list[str]]:
    """Write an .onnx or .pt2 file with a free batch size. Returns the names of its inputs and outputs."""
    check_new_file(path, (".onnx", ".pt2"))
    if isinstance(agent, Mapping):
        group = next(iter(agent)) if group is None and len(agent) == 1 else group
        if group not in agent:
            raise InputError(f"This run has a policy for each of {', '.join(agent)}. Choose one with --group.")
        agent = agent[group]
    elif group is not None:
        raise InputError("This run has no groups of agents.")
    if not isinstance(agent, Agent):
        raise InputError("A language model is not exported: its run folder has one that from_pretrained loads.")
    onnx = path.suffix.lower() == ".onnx"
    if onnx:
        require("onnxscript", "onnx")
    if agent.normalizer is not None and agent.normalizer.obstacle:
        warnings.warn(
            f"{agent.normalizer.obstacle} lies above NormalizeObservation, so the file does not normalise: "
            "it takes what those wrappers give.",
            stacklevel=2,
        )
    parts = agent.task.observations.parts
    inputs, outputs = _names(parts), _names(agent.task.actions.parts)
    examples = tuple(_leaving(part.spec.zero((2,)), part) for part in parts)
    if (memory := agent.policy.recurrent) is not None:
        inputs, outputs = [*inputs, state := str(agent.policy.stored[STATE])], [*outputs, f"next.{state}"]
        examples += (torch.zeros(2, memory.size),)
    batch = torch.export.Dim("batch")
    with _blaming_encoder(agent), _quiet(), torch.no_grad(), replacing(path) as scratch:
        shapes = (tuple({0: batch} for _ in examples),)
        program = torch.export.export(
            _Deterministic(agent).eval().requires_grad_(False), examples, dynamic_shapes=shapes, strict=False
        )
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It would give away this machine's paths.
        if onnx:
            torch.onnx.export(
                program,
                examples,
                scratch,
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=shapes,
                external_data=False,
                verbose=False,
            )
        else:
            program.example_inputs = None  # They would be stored as a pickle.
            torch.export.save(program, scratch)
    return inputs, outputs
