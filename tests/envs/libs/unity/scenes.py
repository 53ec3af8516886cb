"""What the stand-in player simulates.

A scene has `brains`, by name, and `play()`, a generator that starts afresh at each reset. It yields
each call's records by behaviour, and is sent each behaviour's actions, as (continuous, discrete) pairs.
A record is the keywords of `wire.agent_info`, with "seen" for the observations that a trainer should
make of it, or else the finished bytes.
"""

import itertools
import random
from pathlib import Path

from tests.envs.libs.unity import wire


def vector(values, name=""):
    return wire.observation([len(values)], values, name=name), values


def record(id, sensors, **others):
    return {"id": id, "observations": [sent for sent, _ in sensors], "seen": [seen for _, seen in sensors], **others}


def _flat(nested):
    return [x for part in nested for x in _flat(part)] if isinstance(nested, list) else [nested]


class Zoo:
    """One of everything. What agents see depends on the seed and on the actions that they were given."""

    def __init__(self, seed, layout="chw"):
        self.random, self.channels_last = random.Random(seed), layout == "hwc"
        self.package_version = "2.3.0-exp.3" if self.channels_last else "3.0.0"
        self.brains = {
            "Runner?team=0": wire.brain("Runner?team=0", 2),
            "Seer?team=0": wire.brain("Seer?team=0", 0, [4], legacy=True),
            "Squad?team=1": wire.brain("Squad?team=1", 1, [3, 200]),
        }

    def values(self, count):
        return [self.random.randrange(-64, 64) / 16 for _ in range(count)]

    def camera(self, name, channels, decoded=0, mapping=(), axes=True):
        planes = [
            [[self.random.randrange(256) for _ in range(9)] for _ in range(8)] for _ in range(decoded or channels)
        ]
        shape = [8, 9, channels] if self.channels_last else [channels, 8, 9]
        axes = ([2, 2, 1] if self.channels_last else [1, 2, 2]) if axes else ()
        scaled = [[x / 255 for x in _flat(plane)] for plane in planes]
        if not decoded:
            sent = zip(*scaled, strict=True) if self.channels_last else scaled
            return wire.observation(shape, [x for part in sent for x in part], axes=axes, name=name), scaled
        sources = mapping or ([0, 0, 0] if channels == 1 else range(decoded))
        merged = [[plane for plane, to in zip(scaled, sources, strict=True) if to == c] for c in range(channels)]
        pngs = b"".join(wire.png(planes[i : i + 3]) for i in range(0, decoded, 3))
        seen = [[sum(xs) / len(xs) for xs in zip(*group, strict=True)] for group in merged]
        return wire.observation(shape, pngs=pngs, mapping=mapping, name=name), seen

    def sensors(self, name, last):
        if name.startswith("Runner"):
            return [vector(self.values(2) + (last or [0, 0]))]
        if name.startswith("Seer"):
            return [
                self.camera("colour", 3, 3),
                self.camera("grey", 1, 3),
                self.camera("grid", 2),
                self.camera("plain", 3, axes=False),
                self.camera("stacked", 4, 6),
                self.camera("thinned", 2, 6, [0, 0, 0, -1, 1, -1]),
            ]
        entities = self.values(2 * self.random.randrange(4))
        entities += [0] * (6 - len(entities))
        return [(wire.observation([3, 2], entities, axes=[4, 1]), entities), vector(last or [0, 0, 0])]

    def make(self, name, id, last, **flags):
        extras = {"group": id % 2 + 1, "group_reward": self.values(1)[0]} if name.startswith("Squad") else {}
        if not name.startswith("Runner") and self.random.random() < 0.7:
            width = 4 if name.startswith("Seer") else 203
            # The first choice of the second branch and the last of the first stay allowed.
            extras["forbidden"] = [i not in (2, 3) and self.random.random() < 0.5 for i in range(width)]
        return record(id, self.sensors(name, last), reward=self.values(1)[0], **extras, **flags)

    def play(self):
        runner, seer, squad = self.brains
        # By id: behaviour, decision period, the tick of its first decision, and what follows an episode's end.
        agents = {
            1: [runner, 1, 0, "restart"],
            2: [runner, 2, 1, "pause"],
            -7: [runner, 3, 0, "respawn"],
            4: [runner, 2, 6, "vanish"],
            10: [seer, 4, 3, "restart"],
            20: [squad, 2, 0, "restart"],
            21: [squad, 5, 2, "respawn"],
        }
        last, fresh = {}, itertools.count(100)
        for tick in itertools.count():
            ends, asks = {name: [] for name in self.brains}, {name: [] for name in self.brains}
            for id, (name, period, start, afterwards) in list(agents.items()):
                due = tick >= start and (tick - start) % period == 0
                if id in last and self.random.random() < 0.15:
                    ends[name].append(
                        self.make(name, id, last.pop(id), done=True, truncated=self.random.random() < 0.5)
                    )
                    due, agent = afterwards in ("restart", "respawn"), agents.pop(id)
                    id = next(fresh) if afterwards == "respawn" else id
                    agent[2] = tick + 3 if afterwards == "pause" else start
                    agents.update({} if afterwards == "vanish" else {id: agent})
                if due:
                    asks[name].append(self.make(name, id, last.get(id)))
            if tick % 7 == 5:
                ends[runner].append(self.make(runner, 999, None, done=True))  # It never asked for a decision.
            for records in asks.values():
                self.random.shuffle(records)
            if tick % 5 == 4 and any(ends.values()):  # A call with nothing but ends.
                yield ends
                ends = {name: [] for name in self.brains}
            actions = yield {name: ends[name] + asks[name] for name in self.brains}
            for name, records in asks.items():
                for asked, (continuous, discrete) in zip(records, actions.get(name, []), strict=True):
                    last[asked["id"]] = continuous + discrete


class Cues:
    """A task to learn. Each decision earns up to 1, which arrives with that agent's next record.

    A Matcher earns by steering to the number that it sees. A Chooser earns only at the end of its episode,
    for each time that it named the lit lamp, so credit has to travel along its own decisions.
    """

    package_version = "3.0.0"
    LENGTH = 4

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.brains = {
            "Matcher?team=0": wire.brain("Matcher?team=0", 1),
            "Chooser?team=0": wire.brain("Chooser?team=0", 0, [4]),
        }

    def agent(self, id, chooser):
        """Yields the records of each decision, and is sent the action."""
        ended = []
        while True:
            reward = score = 0
            for step in range(self.LENGTH):
                cue = self.random.randrange(3) if chooser else self.random.uniform(-0.8, 0.8)
                seen = [cue == 0, cue == 1, cue == 2, step, score] if chooser else [cue]
                extras = {"forbidden": [0, 0, 0, 1], "group": 1 + id % 2} if chooser else {}
                continuous, discrete = yield [*ended, record(id, [vector(seen)], reward=reward, **extras)]
                assert discrete != [3], "a forbidden action was chosen"
                ended, score = [], score + (discrete == [cue])
                reward = 0 if chooser else 1 - abs(continuous[0] - cue)
            outcome = {"group_reward": score, **extras} if chooser else {"reward": reward, "truncated": True}
            ended = [record(id, [vector(seen)], done=True, **outcome)]

    def play(self):
        matcher, chooser = self.brains
        cast = [(chooser, 3, i) for i in range(12)] + [(matcher, 2 + i % 4, i) for i in range(12)]
        agents = [self.agent(id, name == chooser) for id, (name, _, _) in enumerate(cast)]
        ready = [next(agent) for agent in agents]
        for tick in itertools.count():
            due = {name: [] for name in self.brains}
            for id, (name, period, offset) in enumerate(cast):
                if (tick + offset) % period == 0:
                    due[name].append(id)
            actions = yield {name: [each for id in ids for each in ready[id]] for name, ids in due.items()}
            for name, ids in due.items():
                for id, action in zip(ids, actions.get(name, []), strict=True):
                    ready[id] = agents[id].send(action)


class Crowd:
    """Many agents of one kind, which cost the player next to nothing. One in `turnover` restarts at each call."""

    package_version = "3.0.0"

    def __init__(self, seed, count, width=8, turnover=0):
        self.count, self.width, self.turnover = int(count), int(width), int(turnover)
        self.brains = {"Crowd?team=0": wire.brain("Crowd?team=0", 2)}

    def play(self):
        def info(id, done):
            values = [id + i % 8 / 8 for i in range(self.width)]
            return wire.block(1, wire.agent_info(id, [vector(values)[0]], reward=0.5, done=done))

        asks = b"".join(info(id, False) for id in range(self.count))
        ends = b"".join(info(id, True) for id in range(0, self.count, self.turnover)) if self.turnover else b""
        yield {"Crowd?team=0": asks}
        while True:
            yield {"Crowd?team=0": ends + asks}


class Replay:
    """A recording's own bytes, one record a call."""

    package_version = "1.0.0"

    def __init__(self, seed, path):
        parameters, self.infos = wire.read_demo(Path(path).read_bytes())
        self.name = wire.fields(parameters)[7][0].decode()
        self.brains = {self.name: parameters}

    def play(self):
        for info in itertools.cycle(self.infos):
            yield {self.name: wire.block(1, info)}


class Growing:
    """One more agent at each call, and from the call `second` on, another behaviour."""

    package_version = "3.0.0"

    def __init__(self, seed, most, second=10**9):
        self.most, self.second = int(most), int(second)
        self.brains = {name: wire.brain(name, 1) for name in ("Early?team=0", "Late?team=0")}

    def play(self):
        for tick in itertools.count():
            early = [record(id, [vector([id])]) for id in range(min(tick + 1, self.most))]
            yield {"Early?team=0": early, "Late?team=0": [record(-1, [vector([0])])] * (tick >= self.second)}


class Exploding(Growing):
    """From the call `most` on, its agent sees NaN."""

    def play(self):
        for tick in itertools.count():
            yield {"Early?team=0": [record(0, [vector([0 if tick < self.most else float("nan")])])]}


SCENES = {scene.__name__.lower(): scene for scene in (Zoo, Cues, Crowd, Replay, Growing, Exploding)}
