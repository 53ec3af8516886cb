"""Loops written from the parts learn under both libraries, with only the imports changed."""

import re
from pathlib import Path

import pytest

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
