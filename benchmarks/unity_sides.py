"""Driving a player through Canter or through Unity's `mlagents-envs`. Each side runs under its own Python.

python -m benchmarks.unity_sides SIDE (transcript | time) PLAYER CALLS OUT.json
"""

import json
import socket
import statistics
import sys
import time
from pathlib import Path

import numpy as np

SEED, TIME_SCALE, AREAS = 11, 4.0, 2


def check_isolated() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit(
            "mlagents-envs listens on every interface. Run this where there is only lo: make unity-official"
        )


def decide(observations: list, allowed: np.ndarray, continuous: int, branches: tuple) -> tuple:
    """A policy that both sides can run on one agent, and that follows its last sensor and its mask."""
    code = int(np.abs(np.round(observations[-1] * 765)).sum())
    parts = np.split(allowed, np.cumsum(branches)[:-1]) if branches else []
    options = [np.flatnonzero(part) for part in parts]
    return [(code + i) % 17 / 8 - 1 for i in range(continuous)], [int(some[code % len(some)]) for some in options]


def event(call: int, name: str, agent: int, end: str, observations: list, allowed: list, *numbers: float) -> dict:
    """`numbers` are the reward, the group and the group's reward."""
    exact = [call, name, int(agent), end, [bool(x) for x in allowed], *map(float, numbers)]
    return {"exact": exact, "observations": [x.tolist() for x in observations]}


class Official:
    def __init__(self, player: str) -> None:
        check_isolated()
        from mlagents_envs.base_env import ActionTuple
        from mlagents_envs.environment import UnityEnvironment
        from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
        from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel

        engine, parameters = EngineConfigurationChannel(), EnvironmentParametersChannel()
        engine.set_configuration_parameters(time_scale=TIME_SCALE, target_frame_rate=-1, capture_frame_rate=60)
        parameters.set_float_parameter("mass", 2.5)
        channels = [engine, parameters]
        self.env = UnityEnvironment(player, seed=SEED, num_areas=AREAS, no_graphics=True, side_channels=channels)
        self.actions = ActionTuple
        self.env.reset()

    def transcript(self, calls: int) -> list:
        events = []
        for call in range(calls):
            if call:
                self.env.step()
            for name, spec in self.env.behavior_specs.items():
                asking, ended = self.env.get_steps(name)
                for index, agent in enumerate(ended.agent_id):
                    end = "truncated" if ended.interrupted[index] else "terminated"
                    numbers = ended.reward[index], ended.group_id[index], ended.group_reward[index]
                    events.append(event(call, name, agent, end, [x[index] for x in ended.obs], [], *numbers))
                chosen = []
                for index, agent in enumerate(asking.agent_id):
                    seen = [x[index] for x in asking.obs]
                    allowed = ~np.concatenate([x[index] for x in asking.action_mask or ()] or [np.zeros(0, bool)])
                    numbers = asking.reward[index], asking.group_id[index], asking.group_reward[index]
                    events.append(event(call, name, agent, "", seen, allowed, *numbers))
                    chosen.append(decide(seen, allowed, *spec.action_spec))
                if chosen:
                    self.env.set_actions(name, self.actions(*map(np.array, zip(*chosen, strict=True))))
        return events

    def stepper(self):
        (name,) = self.env.behavior_specs
        action = np.full((len(self.env.get_steps(name)[0]), 2), 0.5, np.float32)

        def step() -> float:
            self.env.set_actions(name, self.actions(action))
            self.env.step()
            return float(self.env.get_steps(name)[0].obs[0].sum(dtype=np.float64))

        return step


class Canter:
    def __init__(self, player: str) -> None:
        from canter.envs import UnityMLAgentsEnv

        options = {"seed": SEED, "num_areas": AREAS, "no_graphics": True, "time_scale": TIME_SCALE}
        self.env = UnityMLAgentsEnv(player, environment_parameters={"mass": 2.5}, **options)
        self.env.set_seed(SEED)  # A new player, which the probe has not stepped.
        self.data = self.env.reset()

    def transcript(self, calls: int) -> list:
        events, env, data = [], self.env, self.data
        while True:
            call = env._scenes[0].calls - 1
            actions = env.full_action_spec.zero()
            for name, behavior in env._behaviors.items():
                for slot, agent in enumerate(data[name].unbind(0)):
                    seen = agent["observation"]
                    seen = [x.numpy() for x in (seen.values() if len(behavior.sensors) > 1 else [seen])]
                    numbers = agent.get("reward", 0), agent["group_id"], agent.get("group_reward", 0)
                    if agent["done"]:
                        end = "truncated" if agent["truncated"] else "terminated"
                        events.append(event(call, name, agent["agent_id"], end, seen, [], *numbers))
                    elif agent["mask"]:
                        allowed = np.asarray(agent.get("action_mask", ()), bool)
                        events.append(event(call, name, agent["agent_id"], "", seen, allowed, *numbers))
                        parts = filter(None, decide(seen, allowed, behavior.continuous, behavior.branches))
                        for column, part in zip(actions[name].values(), parts, strict=True):
                            column.numpy()[slot : slot + 1] = part
            if call == calls - 1 and not env._halfway:
                return events
            data = env.step(actions)["next"]

    def stepper(self):
        (name,) = self.env._behaviors
        actions = self.env.full_action_spec.zero() + 0.5

        def step() -> float:
            # A message in which agents end and restart is two steps here, and both count.
            while not (group := self.env.step(actions.copy())["next", name])["mask"].any():
                pass
            return float(group["observation"].numpy().sum(dtype=np.float64))

        return step


def time_steps(step, calls: int) -> dict:
    seconds = []
    for _ in range(10 + calls):
        start = time.perf_counter()
        total = step()
        seconds.append(time.perf_counter() - start)
    return {"seconds": statistics.median(seconds[10:]), "total": total}


def main(side: str, task: str, player: str, calls: str, out: str) -> None:
    driver = {"official": Official, "canter": Canter}[side](player)
    try:
        result = driver.transcript(int(calls)) if task == "transcript" else time_steps(driver.stepper(), int(calls))
    finally:
        driver.env.close()
    Path(out).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
