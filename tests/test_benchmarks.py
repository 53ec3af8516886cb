"""The benchmarks' own arithmetic and checks. Nothing is timed here."""

import contextlib
import os
import sys

import numpy as np
import pytest

from benchmarks import graphs, report
from benchmarks.compare import Comparison, markdown
from benchmarks.races import results
from benchmarks.races.entrants import _canter_settings
from benchmarks.races.results import Result
from benchmarks.races.settings import RACES
from benchmarks.races.turns import Runner, run_phase
from benchmarks.sides import Timing, _check_same
from canter.training.runs.config import make_config


def family(title, *ratios, **options):
    rows = [{"name": "row", "ratio": ratio, "reach": None} for ratio in ratios]
    unset = dict.fromkeys(("floor", "reach", "aim", "part_of", "beside_best"))
    return {"title": title, "rows": rows, "headline": True, "peers": ["torchrl"], **unset, **options}


def test_the_headline_weighs_families_and_ignores_rows_that_a_peer_cannot_run():
    table = [
        family("A", 2, 2, 2, None),
        family("B, one part", 4),
        family("B, other", 16),
        family("C", 99, headline=False),
    ]
    for part in table[1:3]:
        part["part_of"] = "B"
    assert report.headline(dict(enumerate(table))) == pytest.approx(4)


def test_a_change_counts_only_beyond_the_threshold_and_the_noise():
    def compared(*base):
        return Comparison("row", Timing(samples=[1.0] * 5), Timing(samples=list(base)))

    rows = [
        compared(1.2, 1.21, 1.19, 1.2, 1.2),
        compared(*[0.8] * 5),
        compared(*[1.03] * 5),
        compared(0.6, 2, 1.2, 0.8, 1.7),
    ]
    assert [row.verdict for row in rows] == [1, -1, 0, 0]
    assert "1 improved and 1 worsened" in markdown("main", rows)


@pytest.mark.parametrize("theirs", [{"x": np.ones(2) * 1.1}, {"x": np.ones((2, 1))}, {"y": np.ones(2)}])
def test_sides_that_disagree_are_not_timed(theirs):
    with pytest.raises(AssertionError):
        _check_same({"x": np.ones(2)}, theirs, 1e-4, "row")


def test_floors_and_the_targets_over_several_families_are_judged():
    losses = [family("On", 2, floor=2.08, part_of="Losses"), family("Off", 8, 8, floor=2.76, part_of="Losses")]
    others = [family(str(i), 5.9) for i in range(9)]
    text = report.summary(dict(enumerate(losses + others)))
    assert "| 2.08x, MISSED |" in text
    assert "| 2.76x, met |" in text
    assert "| 3 | 5.04x | 2x | - | 4x, met | 6x |" in text
    assert text.endswith("| 5.41x, met | 6x, MISSED | 12x |")
    partial = report.summary(dict(enumerate(losses[1:] + others[1:])))
    assert "both families" not in partial
    assert partial.endswith("| - | - | - |")


@pytest.mark.parametrize("name", graphs.ROWS)
def test_the_plain_update_and_the_one_to_capture_do_the_same(name):
    plain, ours = (graphs.ROWS[name].job(minimizer) for minimizer in (graphs.torch_adam, graphs.flat_adam))
    graphs.check_same(plain, ours, ours.run)


def test_an_update_that_leaves_the_weights_alone_is_not_timed():
    row = graphs.ROWS["PPO 64 wide, batch 64"]
    plain, twin, idle = (row.job(graphs.torch_adam) for _ in range(3))
    with pytest.raises(AssertionError, match="weights moved"):
        graphs.check_same(plain, idle, twin.run)


@pytest.mark.parametrize("name", RACES)
def test_canter_accepts_each_races_settings(name):
    race = RACES[name]
    make_config(type(race.settings).__name__.lower(), race.env, "none", None, _canter_settings(race))


def test_a_races_table_pairs_seeds_and_names_a_peer_that_cannot_run():
    def runs(entrant, cache, *loops):
        return [Result("ppo", entrant, cache, seed, None, loop, loop + 1, 500) for seed, loop in enumerate(loops)]

    found = runs("canter", "warm", 1, 2, 4) + runs("canter", "cold", 3, 3, 3) + runs("sb3", "cold", 11, 9, 48)
    found += [Result("ppo", "sbx", cache, 0, "no JAX") for cache in ("cold", "warm")]
    warm, cold, *failed = results.table(found).splitlines()[2:]
    assert "| warm | 2.0 s / 11.0 s = 11x | 10x, met |" in warm
    assert "| cold | 3.0 s / 11.0 s = 3.67x | - |" in cold
    assert ["cannot run (no JAX)" in row for row in failed] == [True, True]


_RUNNER = """
import json, sys
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[1]))
for phase in json.loads(sys.argv[2]):
    connection.send_bytes(json.dumps({"phase": phase}).encode())
    connection.recv_bytes()
raise ValueError("out of phases")
"""


@pytest.mark.skipif(os.name != "posix", reason="Turns are taken by signals.")
def test_runners_wait_for_each_other_and_one_may_fail(tmp_path):
    commands = [[sys.executable, "-c", _RUNNER]] * 2 + [[str(tmp_path / "missing")]]
    with contextlib.ExitStack() as stack:
        sound, failing, absent = runners = [
            stack.enter_context(contextlib.closing(Runner(command, phases, {}, tmp_path / f"{len(phases)}.txt")))
            for command, phases in zip(commands, ("abc", "a", ""), strict=True)
        ]
        run_phase(dict.fromkeys(runners, 0.005))
        assert sound.found == failing.found == {"phase": "a"}
        run_phase(dict.fromkeys(runners, 0.005))
    assert (sound.found, sound.error, len(sound.seconds)) == ({"phase": "b"}, None, 2)
    assert failing.error == "exit status 1: ValueError: out of phases"
    assert "No such file" in absent.error
