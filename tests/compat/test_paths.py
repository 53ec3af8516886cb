"""TorchRL's import paths, and what is said of the names that Canter lacks."""

import importlib
import pickle
import sys
import warnings

import pytest

import canter
from canter.compat.paths import names_at
from canter.compat.table import INSTEAD, PATHS
from canter.envs import GymEnv


@pytest.mark.parametrize("path", sorted(PATHS))
def test_a_path_has_whatever_torchrl_has_there_and_canter_has_anywhere(torchrl, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs, shared = importlib.import_module(f"torchrl.{path}"), {}
    for name, source in names_at(path).items():
        if hasattr(theirs, name):
            exec(f"from canter.{path} import {name}", shared)
            assert shared[name] is getattr(source, name)


def test_paths_are_reached_as_attributes_too():
    assert canter.data.replay_buffers.samplers.SliceSampler is canter.data.SliceSampler
    assert not hasattr(canter.envs, "SelectTransform")


@pytest.mark.parametrize(
    "statement, message",
    [
        ("from canter.envs import SelectTransform", "TorchRL's envs.SelectTransform. Use ExcludeTransform"),
        ("from canter.objectives.ppo import PPOLoss", "Use ClipPPOLoss"),
        ("from canter.trainers import Trainer", "Use canter.train"),
        ("import canter.checkpoint", "Use canter.train"),
        ("from canter.data.datasets.d4rl import D4RLExperienceReplay", "Use MinariExperienceReplay"),
        ("from canter.envs.transforms import StepCountr", r"Did you mean StepCounter\?"),
        ("from canter.modules import WorldModelWrapper", "does not have TorchRL's modules.WorldModelWrapper"),
    ],
)
def test_a_name_that_is_lacking_says_so(statement, message):
    with pytest.raises(ImportError, match=message):
        exec(statement)


def test_advice_is_only_for_what_is_lacking():
    assert not {name for path in PATHS for name in names_at(path)} & INSTEAD.keys()


def test_pickle_can_search_every_module():
    importlib.import_module("canter.data.replay_buffers")
    assert "canter.data.replay_buffers" in sys.modules
    assert pickle.whichmodule(lambda: None, "nowhere") == __name__
    assert pickle.whichmodule(object(), "nowhere") == "__main__"


def test_a_discrete_space_has_its_class():
    from canter.data.tensor_specs import CategoricalBox

    assert isinstance(GymEnv("CartPole-v1").action_spec.space, CategoricalBox)
    assert not isinstance(GymEnv("Pendulum-v1").action_spec.space, CategoricalBox)


def test_timers(monkeypatch):
    from canter._utils import logger, timeit

    clock, printed = iter([0.0, 1.0, 1.0, 4.0]), []
    monkeypatch.setattr(timeit, "_now", lambda self: next(clock))
    monkeypatch.setattr(logger, "info", printed.append)
    timeit.erase()
    with timeit("work"):
        pass
    timeit("work")(list)()
    assert (timeit.todict(prefix="time"), timeit.todict(percall=False)) == ({"time/work": 2.0}, {"work": 4.0})
    for _ in range(6):
        timeit.printevery(2, 6)
    assert printed == ["work: 2000.0000 ms a call, 4.0000 s in all"] * 2


def test_compiling_starts_after_the_warmup():
    import torch
    from canter._utils import compile_with_warmup

    graphs = []
    double = compile_with_warmup(lambda x: 2 * x, warmup=2, backend=lambda graph, _: graphs.append(graph) or graph)
    assert [(double(torch.ones(())).item(), len(graphs)) for _ in range(3)] == [(2, 0), (2, 0), (2, 1)]
