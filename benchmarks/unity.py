"""Hold Canter to Unity's official `mlagents-envs` on the stand-in player, and time a step of 1,000 agents.

make unity-official
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.unity_sides import check_isolated
from tests.envs.libs.unity.player import build

CALLS, ROUNDS, TARGET = 200, 2, 2.0
NEVER_DECIDED = 999  # The stand-in's id for an end without a decision. Canter drops it, having no transition to end.
TELEMETRY = "b664a4a9-d86f-5a5f-95cb-e8353a7e8356"  # The analytics side channel, on which Canter sends nothing.
CROWDS = {"1,000 agents": (1000, 8), "1,000 agents, 10 restart each step": (1000, 8, 100)}


def run_side(pythons: dict[str, str], side: str, task: str, player: Path, calls: int) -> Any:
    out = player.with_name("out.json")
    command = [pythons[side], "-m", "benchmarks.unity_sides", side, task, str(player), str(calls), str(out)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads(out.read_text())


def compare(pythons: dict[str, str], folder: Path) -> None:
    events, received = {}, {}
    for side in pythons:
        journal = folder / f"{side}.jsonl"
        found = run_side(pythons, side, "transcript", build(folder / side, "zoo", "--journal", journal), CALLS)
        for each in found:
            if each["exact"][0] == 0:  # A reset returns no reward.
                each["exact"][5] = each["exact"][7] = 0
        events[side] = sorted((e for e in found if e["exact"][2] != NEVER_DECIDED), key=lambda e: e["exact"][:4])
        entries = [json.loads(line) for line in journal.read_text().splitlines()]
        for entry in entries:
            entry["frames"] = [frame for frame in entry.get("frames", ()) if frame[0] != TELEMETRY]
        last = entries[-1]["pid"]
        received[side] = [e for e in entries if e.pop("pid") == last and ("actions" in e or "seed" in e)]
    for ours, theirs in zip(events["canter"], events["official"], strict=True):
        if ours["exact"] != theirs["exact"]:
            raise SystemExit(f"Canter saw {ours['exact']}, and mlagents-envs saw {theirs['exact']}.")
        for mine, other in zip(ours["observations"], theirs["observations"], strict=True):
            np.testing.assert_allclose(mine, other, rtol=0, atol=1e-6, strict=True, err_msg=str(ours["exact"]))
    for ours, theirs in zip(received["canter"], received["official"], strict=True):
        if ours != theirs:
            raise SystemExit(f"The player received {ours} from Canter, and {theirs} from mlagents-envs.")
    ends = sum(bool(each["exact"][3]) for each in events["canter"])
    actions = sum(len(some) for entry in received["canter"] for some in entry.get("actions", {}).values())
    print(f"Both sides agree over {CALLS} calls: {len(events['canter'])} records, {ends} ends and {actions} actions.")


def time_crowds(pythons: dict[str, str], folder: Path) -> None:
    rows = []
    for index, (title, options) in enumerate(CROWDS.items()):
        player = build(folder / f"crowd-{index}", "crowd", *options, "--deaf")
        rounds = [{side: run_side(pythons, side, "time", player, 60) for side in pythons} for _ in range(ROUNDS)]
        if len({result["total"] for results in rounds for result in results.values()}) != 1:
            raise SystemExit(f"The sides saw different observations: {rounds}.")
        ours, theirs = (statistics.median(results[side]["seconds"] for results in rounds) for side in pythons)
        verdict = f"{TARGET:g}x, {'met' if theirs / ours >= TARGET else 'MISSED'}"
        rows.append([title, f"{ours * 1e3:.2f} ms", f"{theirs * 1e3:.2f} ms", f"{theirs / ours:.1f}x", verdict])
    print(f"\n{report.machine()}\n\n" + report.table(["Step", "Canter", "mlagents-envs", "Ratio", "Target"], rows))
    if any("MISSED" in row[-1] for row in rows):
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python that has mlagents-envs 1.1.0")
    parser.add_argument("--only", choices=["compare", "time"])
    args = parser.parse_args()
    check_isolated()
    pythons = {"canter": sys.executable, "official": args.python}
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "time":
            compare(pythons, Path(folder))
        if args.only != "compare":
            time_crowds(pythons, Path(folder))


if __name__ == "__main__":
    main()
