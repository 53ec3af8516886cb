"""The process of one side. It stops at the end of each phase, until every side has got that far."""

import json
import sys
import tempfile
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.episodes import at_step, play
from benchmarks.races.entrants import ENTRANTS, Entry
from benchmarks.races.settings import RACES


def main(descriptor: int, name: str, race_name: str, seed: int, scale: float, episodes: int, priming: bool) -> None:
    connection, entrant, race = Connection(descriptor), ENTRANTS[name], RACES[race_name].scaled(scale)

    def end_phase(**found: object) -> None:
        connection.send_bytes(json.dumps(found).encode())
        connection.recv_bytes()

    # Priming fills the caches under the race's own settings, since RLtools compiles the number of steps in.
    at_step(race.env, race.priming_steps if priming else 1, end_phase)
    with tempfile.TemporaryDirectory() as folder:
        act = entrant.train(Entry(race, seed, Path(folder), end_phase))
        end_phase()
        end_phase(mean_return=play(act, race.env, episodes), version=version(entrant.package))


if __name__ == "__main__":
    main(int(sys.argv[1]), **json.loads(sys.argv[2]))
