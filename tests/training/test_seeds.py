"""A folder of seeds that was stopped goes on."""

import shutil
import signal

import pytest
import torch

from canter.cli.main import main
from canter.training.loop.on_policy import OnPolicyLoop
from canter.training.runs.folder import RunFolder
from tests.training.algorithms.test_graphs import weights

TRAIN = "train a2c CartPole-v1 --steps 48 --num-envs 2 --rollout-steps 8 --hidden 4 --eval-episodes 1 --no-graphs"
SEEDS = f"{TRAIN} --out run --seeds 3 10 4 --jobs 1"


def canter(command):
    return main(command.split())


def ended():
    return {seed: summary["steps"] for seed in (3, 10, 4) if (summary := RunFolder(f"run/seed-{seed}").summary())}


@pytest.fixture
def rounds(tmp_path, monkeypatch):
    """The seed of each round so far. Ctrl-C is pressed in the fifth and in the twelfth."""
    seen, iterate = [], OnPolicyLoop.iterate

    def watched(loop):
        seen.append(loop.settings.seed)
        if len(seen) in (5, 12):
            signal.raise_signal(signal.SIGINT)
        return iterate(loop)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(OnPolicyLoop, "iterate", watched)
    return seen


@pytest.mark.parametrize("again, order", [("resume run --jobs 1", [4] * 3 + [10]), (SEEDS, [10] + [4] * 3)])
def test_the_seeds_that_are_left_are_trained_and_no_round_twice(rounds, capsys, again, order):
    assert canter(SEEDS) == 130
    assert capsys.readouterr().err == "Saved at step 32. Carry on with: canter resume run\n"
    assert ended() == {3: 48}
    assert canter(again) == 0
    assert (ended(), rounds) == ({3: 48, 10: 48, 4: 48}, [3, 3, 3, 10, 10, *order])
    rounds.clear()
    assert canter(f"{TRAIN} --out alone --seed 4") == 0
    torch.testing.assert_close(weights("run/seed-4"), weights("alone"), rtol=0, atol=0)
    assert canter(SEEDS) == 2


def test_more_steps_reach_every_seed_though_that_is_stopped_too(rounds):
    assert canter(SEEDS) == 130
    assert canter("resume run --steps 96 --jobs 1") == 130
    assert canter("resume run --jobs 1") == 0
    assert ended() == {3: 96, 10: 96, 4: 96}
    assert len(rounds) == 18


def test_other_settings_do_not_carry_on_a_folder_of_seeds(rounds, capsys):
    assert canter(SEEDS) == 130
    assert canter(f"{SEEDS} --lr 0.5") == 2
    assert "carry on with: canter resume run" in capsys.readouterr().err
    assert len(rounds) == 5


def test_a_seed_whose_folder_is_gone_starts_afresh(rounds):
    assert canter(SEEDS) == 130
    shutil.rmtree("run/seed-4")
    assert canter(SEEDS) == 0
    assert ended() == {3: 48, 10: 48, 4: 48}


@pytest.mark.parametrize("name", ["counter", "method"])
def test_a_hook_that_is_named_starts_afresh_for_each_seed(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"kept_{name}.py").write_text(
        "class Counter:\n"
        "    def __init__(self): self.rounds = []\n"
        "    def __call__(self, training):\n"
        "        self.rounds.append(0)\n"
        "        training.log('rounds', len(counter.rounds))\n"
        "counter = Counter()\n"
        "method = counter.__call__\n"
    )
    assert canter(f"{SEEDS} --hook kept_{name}:{name}") == 0
    assert [RunFolder(f"run/seed-{seed}").metrics()[-1]["rounds"] for seed in (3, 10, 4)] == [3, 3, 3]
