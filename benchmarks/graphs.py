"""Whole updates, captured on a CPU, beside the same in plain PyTorch: python -m benchmarks.graphs [TEXT ...]."""

import argparse
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

from benchmarks import report
from benchmarks.updates import PPO, SAC, Acting, Batch, Form, Job, Minimizer
from canter.modules import capture
from canter.objectives import FlatAdam

SPEED_UP, BUILD_SECONDS, LOAD_SECONDS = 7, 3.0, 0.3
_RATE, _EPSILON, _MAX_NORM = 3e-4, 1e-5, 0.5
_FIRST_CALLS = 5  # The last is the first that is replayed.
_TURN = 0.03  # Seconds.

Run = Callable[[Batch], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Row:
    kind: Callable[[Form, Minimizer], Job]
    form: Form
    reach: float | None = SPEED_UP

    def job(self, minimizer: Minimizer) -> Job:
        torch.manual_seed(0)
        return self.kind(self.form, minimizer)


def _variants(name: str, kind: type[PPO | SAC], form: Form, steps: int) -> dict[str, Row]:
    sequences = f"{form.batch // steps} x {steps} steps"
    forms = {
        f"batch {form.batch}": form,
        "LayerNorm": replace(form, layers="normed"),
        "GELU": replace(form, activation=nn.GELU),
        "residual blocks": replace(form, layers="residual"),
        f"GRUCell with resets, {sequences}": replace(form, memory="cell", steps=steps),
        f"nn.GRU, {sequences}": replace(form, memory="layer", steps=steps),
    }
    return {f"{name} 64 wide, {label}": Row(kind, variant) for label, variant in forms.items()}


ROWS = {
    "PPO 64 wide, batch 64": Row(PPO, Form(nn.Tanh, 64)),
    **_variants("PPO", PPO, Form(nn.Tanh, 256), steps=32),
    **_variants("SAC", SAC, Form(nn.ReLU, 128), steps=16),
    "SAC 256 wide, batch 256": Row(SAC, Form(nn.ReLU, 256, width=256), reach=None),
    "Choosing 1 action": Row(Acting, Form(nn.Tanh, 1), reach=None),
    "Choosing 8 actions": Row(Acting, Form(nn.Tanh, 8), reach=None),
}


def torch_adam(given: Iterable[nn.Parameter]) -> Callable[[Tensor], None]:
    parameters = list(given)
    optimizer = torch.optim.Adam(parameters, _RATE, eps=_EPSILON)

    def minimize(loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward(inputs=parameters)  # So that SAC's actor does not pay for the critics' gradients.
        clip_grad_norm_(parameters, _MAX_NORM)
        optimizer.step()

    return minimize


def flat_adam(parameters: Iterable[nn.Parameter]) -> Callable[[Tensor], object]:
    """torch's Adam reads its step count on the host, so it cannot be captured."""
    return FlatAdam(parameters, _RATE, eps=_EPSILON, max_grad_norm=_MAX_NORM).minimize


def check_same(plain: Job, ours: Job, captured: Run) -> None:
    """Given the same batches and noise, both must return the same and move their weights alike."""
    initial = parameters_to_vector(plain.parameters()).detach()
    for _ in range(2 * _FIRST_CALLS):
        batch = {**plain.example(), "noise": torch.randn(plain.noise_shape)}
        torch.testing.assert_close(captured(batch), plain.run(batch), rtol=1e-4, atol=1e-4)
    expected, found = (parameters_to_vector(job.parameters()).detach() for job in (plain, ours))
    # Measured against the distance moved, since the weights would be close even if neither side had learnt.
    gap, moved = (found - expected).norm().item(), (expected - initial).norm().item()
    assert gap <= 0.01 * moved, f"The weights moved by {moved:.3g}, and differ by {gap:.3g}."


def _seconds(run: Run, batches: Sequence[Batch], calls: int) -> float:
    start = time.perf_counter()
    for batch in itertools.islice(itertools.cycle(batches), calls):
        run(batch)
    return time.perf_counter() - start


def alternate(runs: Sequence[Run], batches: Sequence[Batch], seconds: float) -> list[float]:
    """Each one's median seconds a call, over turns of equal length."""
    for run in runs:
        _seconds(run, batches, _FIRST_CALLS)
    repeats = [math.ceil(_TURN * 3 / _seconds(run, batches, 3)) for run in runs]
    samples: list[list[float]] = [[] for _ in runs]
    end = time.monotonic() + seconds
    while len(samples[0]) < 5 or time.monotonic() < end:
        for run, calls, found in zip(runs, repeats, samples, strict=True):
            found.append(_seconds(run, batches, calls) / calls)
    return [statistics.median(found) for found in samples]


def print_setup_seconds(name: str) -> None:
    """What capturing and the first five calls take beyond five eager calls. It runs in a process of its own."""
    torch.set_num_threads(1)
    job = ROWS[name].job(flat_adam)
    batches = [job.example()]
    _seconds(job.run, batches, _FIRST_CALLS)  # torch's own set-up is not the graph's.
    eager, start = _seconds(job.run, batches, _FIRST_CALLS), time.perf_counter()
    _seconds(capture(job.run, "cpu", cpu=True), batches, _FIRST_CALLS)
    print(time.perf_counter() - start - eager)


def build_and_load(name: str) -> tuple[float, float]:
    """The set-up's seconds with an empty cache, and then in another process with what the first has left there."""
    command = [sys.executable, "-c", f"from benchmarks.graphs import print_setup_seconds as show; show({name!r})"]
    with tempfile.TemporaryDirectory() as folder:
        variables = {**os.environ, "CANTER_CACHE_DIR": folder, "OMP_NUM_THREADS": "1"}
        outputs = [subprocess.check_output(command, cwd=Path(__file__).parents[1], env=variables) for _ in range(2)]
    return float(outputs[0].split()[-1]), float(outputs[1].split()[-1])


def _under(seconds: float, limit: float) -> str:
    return f"{seconds:.2f} s, {'met' if seconds < limit else 'MISSED'}"


def measure(name: str, seconds: float, setup: bool) -> list[str]:
    row = ROWS[name]
    plain, ours = row.job(torch_adam), row.job(flat_adam)
    captured = capture(ours.run, "cpu", cpu=True)
    check_same(plain, ours, captured)
    slow, quick = alternate([plain.run, captured], [plain.example() for _ in range(8)], seconds)
    cells = [name, report.duration(slow), report.duration(quick), report.times(slow / quick)]
    costs = map(_under, build_and_load(name), (BUILD_SECONDS, LOAD_SECONDS)) if setup else ("-", "-")
    return [*cells, report.verdict(slow / quick, row.reach), *costs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="only rows whose name holds one of these")
    parser.add_argument("--seconds", type=float, default=4.0, help="time spent on each row's turns, at least")
    parser.add_argument("--no-setup", action="store_true", help="leave out the times to build and to load")
    args = parser.parse_args()
    names = [name for name in ROWS if not args.texts or any(text in name for text in args.texts)]
    if not names:
        parser.error(f"no row matches. There are: {'; '.join(ROWS)}")
    torch.set_num_threads(1)
    rows = []
    for name in names:
        rows.append(measure(name, args.seconds, not args.no_setup))
        print("  ".join(rows[-1]), flush=True)
    limits = [f"Build, under {BUILD_SECONDS:g} s", f"Load, under {LOAD_SECONDS:g} s"]
    header = ["Work", "Plain PyTorch", "Captured", "Speed-up", "Reach", *limits]
    print(f"\n{report.machine()}\n\n{report.table(header, rows)}")


if __name__ == "__main__":
    main()
