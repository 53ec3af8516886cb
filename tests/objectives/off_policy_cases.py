"""Each off-policy loss on small networks, built from Canter's parts or from TorchRL's."""

import importlib
import re

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from canter.modules import MLP, NormalParamExtractor, TanhNormal

ACTOR_CRITICS = ["DDPGLoss", "TD3Loss", "SACLoss", "REDQLoss", "REDQLoss_deprecated", "CQLLoss", "IQLLoss"]
LOSSES = ["DQNLoss", *ACTOR_CRITICS]


class Repeatable(TanhNormal):
    """Its noise is a function of its mean, so that the order of the draws does not matter."""

    def rsample(self, sample_shape=()):
        sample = self.loc + self.scale * (7 * self.loc.detach()).sin()
        return self._squash(sample.expand(*sample_shape, *sample.shape))


def build(name, library="canter", shared=False, listed=False, family=Repeatable, **options):
    torch.manual_seed(1)
    data, modules, objectives = (importlib.import_module(f"{library}.{x}") for x in ("data", "modules", "objectives"))
    kind = getattr(objectives, name, None) or getattr(importlib.import_module(f"{library}.objectives.deprecated"), name)
    if name == "DQNLoss":
        network = modules.QValueActor(MLP(3, 4, depth=1), spec=data.Categorical(4))
        return kind(network, action_space="categorical", **options)
    trunk = [TensorDictModule(MLP(3, 3, activate_last_layer=True), ["observation"], ["hidden"])] if shared else []
    source, spec = "hidden" if shared else "observation", data.Bounded(-1, 1, (2,))

    def on_trunk(network, inputs, outputs):
        return TensorDictSequential(*trunk, TensorDictModule(network, [source, *inputs], outputs))

    if name in ("DDPGLoss", "TD3Loss"):
        actor = on_trunk(MLP(3, 2, depth=1), [], ["action"])
    else:
        body = on_trunk(nn.Sequential(MLP(3, 4, depth=1), NormalParamExtractor()), [], ["loc", "scale"])
        actor = modules.ProbabilisticActor(
            body, ["loc", "scale"], spec=spec, distribution_class=family, return_log_prob=True
        )
    if name.startswith("REDQ"):
        options = {"num_qvalue_nets": 3, **options}
    count = options.get("num_qvalue_nets", 2)
    critics = [on_trunk(MLP(5, 1, depth=1), ["action"], ["state_action_value"]) for _ in range(count)]
    networks = [actor, critics if listed and name != "DDPGLoss" else critics[0]]
    if name == "IQLLoss":
        networks.append(on_trunk(MLP(3, 1, depth=1), [], ["state_value"]))
    return kind(*networks, **({"action_spec": spec} if name == "TD3Loss" else {}), **options)


def transitions(name, size=(12,)):
    torch.manual_seed(2)
    done = torch.rand(*size, 1) < 0.5
    after = {
        "observation": torch.randn(*size, 3),
        "reward": 2 * torch.randn(*size, 1),
        "done": done,
        "terminated": done & (torch.rand(*size, 1) < 0.6),
    }
    action = torch.randint(4, size) if name == "DQNLoss" else torch.rand(*size, 2) * 1.8 - 0.9
    return TensorDict({"observation": torch.randn(*size, 3), "action": action, "next": after}, size)


def trainable(loss):
    return [parameter for parameter in loss.parameters() if parameter.requires_grad]


def gradients_by_name(loss, term):
    """In either library, by Canter's names without a critic's number. Several critics' gradients are stacked."""
    named = {name: parameter for name, parameter in loss.named_parameters() if parameter.requires_grad}
    grads = torch.autograd.grad(term, list(named.values()), retain_graph=True, materialize_grads=True)
    found = {}
    for name, grad in zip(named, grads, strict=True):
        found.setdefault(re.sub(r"(?<=_network)(_params|\.\d+)", "", name), []).append(grad)
    return {name: torch.stack(each) if len(each) > 1 else each[0] for name, each in found.items()}


def drift(loss):
    """Move the networks away from their targets."""
    for parameter in trainable(loss):
        parameter.data.mul_(1.3).add_(0.05)
    return loss


def total(outputs):
    return sum(value.sum() for name, value in outputs.items() if name.startswith("loss"))
