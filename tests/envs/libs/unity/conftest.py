import itertools
import json
import socket
import subprocess
import sys

import pytest

from canter.envs.libs.unity.link import Link
from tests.envs.libs.unity.player import build


class StandIn:
    """A build of the stand-in player, and what its processes have written down."""

    def __init__(self, folder, *arguments, journal=True):
        self._journal = folder / "journal.jsonl"
        self.path = build(folder, *arguments, *(["--journal", self._journal] if journal else []))

    def noted(self, key):
        lines = self._journal.read_text().splitlines() if self._journal.exists() else []
        return [entry for entry in map(json.loads, lines) if key in entry]

    def since_reset(self):
        """Each call's records, and the actions that answered them."""
        orders, calls = self.noted("actions"), self.noted("records")
        start = max(index for index, order in enumerate(orders) if order["reset"])
        return [call["records"] for call in calls[start:]], [order["actions"] for order in orders[start + 1 :]]


@pytest.fixture
def stand_in(tmp_path):
    pytest.importorskip("grpc")
    if sys.platform == "win32":
        pytest.skip("the stand-in player is started by a shell script")
    numbers = itertools.count()
    return lambda *arguments, **options: StandIn(tmp_path / f"build {next(numbers)}", *arguments, **options)


@pytest.fixture
def press_play(monkeypatch):
    """Makes a stand-in the Editor, started by someone else once Canter listens. Gives a port, and the processes."""
    editors, shake_hands = [], Link.shake_hands

    def arrange(player):
        def start_then_shake_hands(link, *arguments):
            command = [player.path, "--mlagents-port", str(link.port)]
            editors.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            shake_hands(link, *arguments)

        monkeypatch.setattr(Link, "shake_hands", start_then_shake_hands)
        with socket.create_server(("127.0.0.1", 0)) as server:
            return server.getsockname()[1], editors

    yield arrange
    for editor in editors:
        editor.kill()
        editor.wait()
