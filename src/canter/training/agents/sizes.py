"""How large a task's networks and their batches will be, worked out without building them."""

import itertools
import math
from dataclasses import dataclass
from fractions import Fraction

from canter.data.specs import Categorical, MultiCategorical, TensorSpec
from canter.training.agents.task import Task
from canter.training.agents.vision import Image
from canter.training.settings import off_policy
from canter.training.settings.base import AgentSettings
from canter.training.settings.cloning import BCSettings
from canter.training.settings.on_policy import PQNSettings, RolloutSettings


@dataclass(frozen=True)
class Sizes:
    """Of one sample, and of one network that reads it. The defaults are the least that any task has."""

    observation_bytes: int = 1
    action_bytes: int = 1
    features: int = 1  # That are not images.
    pixels: int = 0
    convolved: int = 0  # Values that all the convolutions write.
    convolution_work: int = 0  # Multiply-adds.
    inputs: int = 1  # Of the first dense layer.
    outputs: int = 1

    @classmethod
    def of(cls, task: Task) -> "Sizes":
        seen, acted = task.observation_specs.values(), task.action_specs.values()
        images = [image for key in task.images if (image := Image.of(task.observation_specs[key]))]
        features = sum(_width(spec) for key, spec in task.observation_specs.items() if key not in task.images)
        layers = [_convolutions(image) for image in images]
        return cls(
            observation_bytes=sum(spec.shape.numel() * spec.dtype.itemsize for spec in seen),
            action_bytes=sum(spec.shape.numel() * spec.dtype.itemsize for spec in acted),
            features=features,
            pixels=sum(image.size for image in images),
            convolved=sum(written for each in layers for written, _ in each),
            convolution_work=sum(written * read for each in layers for written, read in each),
            inputs=features + sum(each[-1][0] for each in layers),
            outputs=sum(map(_width, acted)),
        )

    def weights(self, hidden: tuple[int, ...], outputs: int | None = None) -> int:
        """Of the dense layers, which is also their multiply-adds."""
        widths = self.inputs, *hidden, outputs or self.outputs
        return sum(a * b for a, b in itertools.pairwise(widths))


def _width(spec: TensorSpec) -> int:
    if isinstance(spec, MultiCategorical):
        return sum(spec.nvec.flatten().tolist())
    return spec.shape.numel() * (spec.n if isinstance(spec, Categorical) else 1)


def _convolutions(image: Image) -> list[tuple[int, int]]:
    """For each layer, how many values it writes, and how many it reads for each of those."""
    sides, channels, layers = [image.height, image.width], image.size // (image.height * image.width), []
    for cells, kernel, stride in zip(*image.convolutions, strict=True):
        sides = [(side - kernel) // stride + 1 for side in sides]
        layers.append((cells * math.prod(sides), channels * kernel**2))
        channels = cells
    return layers


def network_counts(settings: AgentSettings) -> tuple[int, int]:
    """How many critics there are beside the policy, and how many copies of networks that are not trained."""
    if isinstance(settings, off_policy.SoftSettings | off_policy.REDQSettings):
        return settings.critics, settings.critics * vars(settings).get("target_network", True)
    known = {
        PQNSettings: (0, 0),
        RolloutSettings: (1, 0),
        off_policy.DQNSettings: (0, 1),
        off_policy.DDPGSettings: (1, 2),
        off_policy.TD3Settings: (2, 3),
        off_policy.TD3BCSettings: (2, 3),
        off_policy.CQLSettings: (2, 2),
        off_policy.IQLSettings: (3, 2),
        BCSettings: (0, 1),
    }
    return next((counts for kind, counts in known.items() if isinstance(settings, kind)), (0, 0))


def batch_rows(settings: AgentSettings, collected: int) -> int:
    """The samples in a gradient step, when a round collects that many."""
    size = vars(settings).get("batch_size")
    if isinstance(settings, RolloutSettings):
        parts = vars(settings).get("minibatches") or (round(Fraction(collected, size)) if size else 1)
        return max(collected // max(parts, 1), 1)
    return size or 1
