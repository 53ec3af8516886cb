import importlib
import importlib.util
import os
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from canter.graphs.tracing import is_recording

settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)
# Not the user's own cache, and empty, so that every graph is really built. Workers inherit it.
_cache = tempfile.TemporaryDirectory()
os.environ["CANTER_CACHE_DIR"] = _cache.name


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def torchrl():
    """The oracle."""
    if importlib.util.find_spec("torchrl") is None:
        pytest.skip("needs TorchRL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in ("envs", "modules", "objectives", "collectors"):
            importlib.import_module(f"torchrl.{name}")
    return importlib.import_module("torchrl")


@pytest.fixture(scope="session")
def shared():
    """The folder of real recordings and datasets that may lie beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the data in ../shared")
    return folder


@pytest.fixture(autouse=True)
def no_recording_is_left_open():
    yield
    assert not is_recording()
