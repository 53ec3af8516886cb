"""What each extra must bring. scripts/matrix.sh tries them for real, each alone."""

import socket
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from canter.collectors import RayCollector
from canter.data import read_minari
from canter.errors import MissingExtraError
from canter.training.runs.config import read_toml
from tests import extras

EXTRAS = read_toml(Path(__file__).parents[1] / "pyproject.toml")["project"]["optional-dependencies"]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **options: pytest.fail("It tried to connect."))


def test_each_extra_is_part_of_all_and_is_put_to_work():
    names = EXTRAS.keys() - {"all", "dev"}
    assert Requirement(EXTRAS["all"][0]).extras == names
    assert names <= vars(extras).keys()


@pytest.mark.parametrize("extra, package", [("minari", "huggingface-hub"), ("ray", "grpcio")])
def test_an_extra_has_what_its_library_leaves_optional(extra, package):
    assert package in [Requirement(each).name for each in EXTRAS[extra]]


def test_a_download_without_the_hubs_client_names_the_extra(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    for name in [name for name in sys.modules if name.startswith("minari.storage.remotes.h")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(MissingExtraError, match=r"'minari' extra.*huggingface_hub"):
        read_minari("toy/absent-v0", download=True)


def test_a_ray_address_without_grpc_names_the_extra(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(MissingExtraError, match=r"grpc is not installed\. It comes with Canter's 'ray' extra"):
        RayCollector(lambda: None, None, num_workers=1, frames_per_batch=1, address="ray://127.0.0.1:10001")
