"""Loops written from the parts learn under both libraries, with only the imports changed. And the search runs."""

import re
from pathlib import Path

import pytest

from canter.training.runs.config import read_toml
from examples import search

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("library", ["canter", "torchrl"])
@pytest.mark.parametrize("name", ["ppo_from_parts.py", "dqn_from_parts.py"])
def test_it_learns(name, library, request):
    if library == "torchrl":
        request.getfixturevalue("torchrl")
    source, found = re.sub(r"(?m)^from canter\.", f"from {library}.", (EXAMPLES / name).read_text()), {}
    exec(source, found)
    assert type(found["loss"]).__module__.startswith(library)
    # Acting at random lasts about 22 steps.
    assert sum(found["returns"][-5:]) / 5 > 80


def test_a_search_is_compared_with_the_defaults_on_fresh_seeds(tmp_path):
    pytest.importorskip("optuna")
    comparison = search.main(["--steps", "2048", "--trials", "2", "--jobs", "1", "--out", str(tmp_path)])
    assert [[run.name for run in group.runs] for group in comparison.groups] == [[f"seed-{n}" for n in range(1, 6)]] * 2
    assert all(group.mean_interval[0] < group.mean < group.mean_interval[1] for group in comparison.groups)
    best = read_toml(tmp_path / "trials" / "best.toml")
    assert read_toml(tmp_path / "tuned" / "seed-3" / "config.toml").items() >= best.items()
