"""Algorithms of a user's own."""

import subprocess
import sys
from dataclasses import dataclass

import gymnasium
import pytest

import canter
from canter.errors import InputError
from canter.objectives import A2CLoss, DQNLoss
from canter.training.agents.networks import greedy_policy
from canter.training.algorithms import registry
from canter.training.algorithms.learner import Learner
from canter.training.algorithms.replay_learner import ReplayLearner
from canter.training.api import resume
from canter.training.on_policy import A2CTrainer
from canter.training.settings.base import Algorithm, Settings, setting
from canter.training.settings.off_policy import DQNSettings
from canter.training.settings.on_policy import A2CSettings
from tests import toy_envs
from tests.test_docs import ROOT, code_of


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", registry.algorithms())


def test_no_algorithm_inherits_from_another():
    entries = [entry for entry in registry.algorithms() if entry.name != "grpo"]
    for entry in entries:
        others = [other for other in entries if other.name != entry.name]
        assert issubclass(entry.learner_class(), Learner)
        assert not issubclass(entry.learner_class(), tuple(other.learner_class() for other in others))
        assert not issubclass(entry.settings, tuple(other.settings for other in others))


def test_the_manuals_example_trains_from_an_installed_package_on_the_command_line(tmp_path):
    example = code_of(ROOT / "CONTRIBUTING.md").partition("canter.register")[0]
    (tmp_path / "your_package.py").write_text(example)
    (info := tmp_path / "your_package-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: your_package\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[canter.algorithms]\ngreedy = your_package:GREEDY\n")
    train = "train greedy CartPole-v1 --steps 512 --entropy-penalty 0.5 --eval-episodes 0 --out run"
    for command in (train, "eval run --episodes 2"):
        done = subprocess.run([sys.executable, "-m", "canter", *command.split()], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr
    assert "entropy_penalty = 0.5" in (tmp_path / "run" / "config.toml").read_text()
    with pytest.raises(InputError, match="Unknown algorithm 'greedy'"):
        canter.load(tmp_path / "run")


@dataclass(frozen=True)
class ScaledSettings(A2CSettings):
    scale: float = setting(0.2, "of the critic's loss")


class Scaled(A2CTrainer):
    def make_loss(self):
        return A2CLoss(self.policy.actor, self.critic, critic_coeff=self.settings.scale)


class SoftTargetDQN(ReplayLearner):
    make_policy = staticmethod(greedy_policy)

    def __init__(self, policy, settings):
        super().__init__(policy, settings)
        self.train_with(DQNLoss(policy.actor))

    def update(self, batch, with_actor):
        terms = self.descend(batch, with_actor)
        self.targets.step()
        return terms

    def parts(self):
        return {"target_actor": self.loss.target_value_network}


@pytest.mark.parametrize("settings, learner", [(ScaledSettings, Scaled), (DQNSettings, SoftTargetDQN)])
def test_a_registered_algorithm_learns_resumes_and_loads(tmp_path, settings, learner):
    canter.register(Algorithm("mine", "a test", settings, learner))
    canter.train("mine", toy_envs.discrete, out=tmp_path, steps=4096, eval_episodes=0)
    assert resume(tmp_path, steps=16384, eval_episodes=50).summary["eval_return_mean"] > 0.9
    assert isinstance(env := toy_envs.discrete(), gymnasium.Env)
    assert env.action_space.contains(canter.load(tmp_path).act(env.reset(seed=0)[0]))


@pytest.mark.parametrize(
    "algorithm, message",
    [
        (Scaled, "takes a .*Algorithm"),
        (Algorithm("ppo", "", ScaledSettings, Scaled), "Canter's own"),
        (Algorithm("../up", "", ScaledSettings, Scaled), "only letters"),
        (Algorithm("mine", "", Settings, Scaled), "what loop"),
    ],
)
def test_what_cannot_be_registered_is_refused(algorithm, message):
    with pytest.raises(InputError, match=message):
        canter.register(algorithm)
