"""Whole updates and GAE on a GPU, beside TorchRL eager and at its best: python -m benchmarks.gpu [ROW ...].

The networks read HalfCheetah's 17 observations and give its 6 actions, at batch 256. A time runs from the first
launch to the end of the device's work. `--device cpu` runs the same code, to which the targets do not apply.
"""

import argparse
import contextlib
import functools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import CudaGraphModule, NormalParamExtractor, TensorDictModule

from benchmarks import report
from benchmarks.workload import Library
from canter.training.loop.assembly import open_loop
from canter.training.runs.config import make_config

ENV, OBSERVATIONS, ACTIONS, BATCH, ROWS = "HalfCheetah-v5", 17, 6, 256, 2048
ENVS, ROUND = 8192, 32  # The target for a round of this many envs and steps is 5M steps a second.
Call = Callable[[], Any]
OPEN = contextlib.ExitStack()  # The loops stay open until the process ends.
torchrl = Library("torchrl")


def loop_of(algorithm: str, device: str, **settings: Any) -> Any:
    config = make_config(algorithm, ENV, overrides={"device": device, "batch_size": BATCH, **settings})
    return OPEN.enter_context(open_loop(config.entry, ENV, config.settings))


def canter_sac(device: str, compiled: bool) -> Call:
    settings = {"hidden": (256, 256), "warmup_steps": ROWS, "buffer_size": ROWS, "actor_delay": 1}
    loop = loop_of("sac", device, compile=compiled, **settings)
    while loop.steps < ROWS:
        loop.iterate()
    return functools.partial(loop.updates.take, 1)


def canter_ppo(device: str, compiled: bool) -> Call:
    loop = loop_of("ppo", device, compile=compiled, hidden=(64, 64))
    samples = (learner := loop.learners[""]).with_advantages(loop.envs.collect(0).batches[""])
    return functools.partial(learner.gradient_step, {key: value[:BATCH] for key, value in samples.items()}, False)


def torchrl_actor(width: int, activation: type) -> Any:
    network = torchrl.MLP(OBSERVATIONS, 2 * ACTIONS, num_cells=[width] * 2, activation_class=activation)
    body = TensorDictModule(torch.nn.Sequential(network, NormalParamExtractor()), ["observation"], ["loc", "scale"])
    family = torchrl.TanhNormal if activation is torch.nn.ReLU else torchrl.IndependentNormal
    return torchrl.ProbabilisticActor(body, ["loc", "scale"], distribution_class=family, return_log_prob=True)


def torchrl_update(loss: Any, device: str, mode: str, finish: Call, clip: float | None = None) -> Callable[[Any], Any]:
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4, capturable=device != "cpu")

    def update(batch: TensorDict) -> TensorDict:
        terms = loss(batch)
        sum(term for name, term in terms.items() if name.startswith("loss")).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(loss.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        finish()
        return terms.detach()

    step = torch.compile(update) if "compiled" in mode else update
    return CudaGraphModule(step, warmup=5, in_keys=[], out_keys=[]) if "graph" in mode else step


def torchrl_sac(device: str, mode: str) -> Call:
    network = torchrl.MLP(OBSERVATIONS + ACTIONS, 1, num_cells=[256] * 2, activation_class=torch.nn.ReLU)
    critic = torchrl.ValueOperator(network, ["observation", "action"]).to(device)
    actor = torchrl_actor(256, torch.nn.ReLU).to(device)
    loss = torchrl.SACLoss(actor, critic, loss_function="l2", target_entropy=-ACTIONS)
    loss.make_value_estimator(gamma=0.99, device=device)
    update = torchrl_update(loss, device, mode, torchrl.SoftUpdate(loss, tau=0.005).step)
    flags = {name: torch.zeros(ROWS, 1, dtype=torch.bool) for name in ("done", "terminated")}
    after = {"observation": torch.randn(ROWS, OBSERVATIONS), "reward": torch.randn(ROWS, 1), **flags}
    rows = {"observation": torch.randn(ROWS, OBSERVATIONS), "action": torch.rand(ROWS, ACTIONS), "next": after}
    buffer = torchrl.TensorDictReplayBuffer(storage=torchrl.LazyTensorStorage(ROWS, device=device), batch_size=BATCH)
    buffer.extend(TensorDict(rows, [ROWS], device))
    return lambda: update(buffer.sample())


def torchrl_ppo(device: str, mode: str) -> Call:
    actor = torchrl_actor(64, torch.nn.Tanh).to(device)
    critic = torchrl.ValueOperator(torchrl.MLP(OBSERVATIONS, 1, num_cells=[64] * 2), ["observation"]).to(device)
    loss = torchrl.ClipPPOLoss(actor, critic, entropy_bonus=False, loss_critic_type="l2", normalize_advantage=True)
    update = torchrl_update(loss, device, mode, lambda: None, clip=0.5)
    widths = {"observation": OBSERVATIONS, "advantage": 1, "value_target": 1}
    with torch.no_grad():
        batch = actor(TensorDict({key: torch.randn(BATCH, n) for key, n in widths.items()}, [BATCH], device))
    return lambda: update(batch.copy())


def gae(library: str, device: str, compiled: bool) -> Call:
    value, next_value, reward = (torch.randn(300, 500, 1, device=device) for _ in range(3))
    estimate = Library(library).vec_generalized_advantage_estimate
    done = torch.rand_like(reward) < 0.1
    return functools.partial(
        torch.compile(estimate) if compiled else estimate, 0.99, 0.95, value, next_value, reward, done
    )


def rollout(device: str) -> Call:
    """A round of PPO, collecting and learning, in CartPoles on tensors."""
    settings = {"device": device, "num_envs": ENVS, "rollout_steps": ROUND, "epochs": 1, "minibatches": 4}
    config = make_config("ppo", "torch:CartPole-v1", overrides=settings)
    return OPEN.enter_context(open_loop(config.entry, config.env, config.settings)).iterate


def builders(row: str, device: str) -> dict[str, Callable[[], Call]]:
    if row == "rollout":
        return {"canter": functools.partial(rollout, device)}
    if row == "gae":
        sides = {"canter": ("canter", False), "eager": ("torchrl", False), "compiled": ("torchrl", True)}
        return {name: functools.partial(gae, library, device, on) for name, (library, on) in sides.items()}
    ours, theirs = {"sac": (canter_sac, torchrl_sac), "ppo": (canter_ppo, torchrl_ppo)}[row]
    modes = ["eager", "compiled", *([] if device == "cpu" else ["graph", "compiled graph"])]
    return {
        "canter": functools.partial(ours, device, False),
        "canter --compile": functools.partial(ours, device, True),
        **{mode: functools.partial(theirs, device, mode) for mode in modes},
    }


def seconds(call: Call, device: str, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / calls


def measure(row: str, device: str, calls: int) -> dict[str, float]:
    ready = {}
    for name, build in builders(row, device).items():
        try:
            seconds(call := build(), device, 10)
            ready[name] = call
        except Exception as error:
            if name.startswith("canter"):
                raise
            print(f"{row}: TorchRL cannot run {name}. {type(error).__name__}: {str(error).strip()[:150]}")
    rounds = [{name: seconds(call, device, calls) for name, call in ready.items()} for _ in range(7)]
    return {name: statistics.median(times[name] for times in rounds) for name in ready}


TARGETS = {
    "sac": {"canter": 650e-6, "canter --compile": 400e-6},
    "ppo": {"canter": 300e-6, "canter --compile": 300e-6},
    "gae": {"canter": 60e-6},
    "rollout": {"canter": ENVS * ROUND / 5e6},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(TARGETS)} (all)")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--calls", type=int, default=100, help="in each of the seven turns")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(TARGETS):
        parser.error(f"no such row: {', '.join(unknown)}")
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    lines = []
    for row in args.rows or TARGETS:
        found = measure(row, args.device, args.calls if row != "rollout" else max(args.calls // 20, 1))
        tuned = {name: taken for name, taken in found.items() if name != "eager" and name not in TARGETS[row]}
        best = min(tuned, key=tuned.__getitem__, default=None)
        peers = [report.duration(found.get("eager")), f"{report.duration(tuned[best])} ({best})" if best else "-"]
        for name, target in TARGETS[row].items():
            verdict = f"{report.duration(target)}, {'met' if found[name] <= target else 'MISSED'}"
            lines.append(
                [f"{row}, {name}", report.duration(found[name]), *peers, "-" if args.device == "cpu" else verdict]
            )
    print(
        report.machine() if args.device == "cpu" else f"{torch.cuda.get_device_name(args.device)}, {report.machine()}"
    )
    print(report.table(["Row", "Canter", "TorchRL, eager", "TorchRL, best", "Target"], lines))


if __name__ == "__main__":
    main()
