"""A stand-in for a Unity player: a process that dials the trainer over gRPC and runs one of `scenes`.

Like Unity, it does not retry, blocks on each call, and fails on a reply that lacks something it needs.
`--journal` appends everything that it sent and received to a file, a JSON object a line.
"""

import argparse
import json
import os
import shlex
import signal
import struct
import subprocess
import sys
import time
import uuid
from pathlib import Path

from tests.envs.libs.unity import wire
from tests.envs.libs.unity.scenes import SCENES

_OK, _CLOSING = (wire.block(1, wire.number(1, status)) for status in (200, 400))


def build(folder, *arguments):
    """Lay out a build whose executable runs the stand-in with these arguments. Returns the executable."""
    (folder / "Game_Data").mkdir(parents=True)
    words = [sys.executable, "-m", "tests.envs.libs.unity.player", *map(str, arguments)]
    executable = folder / "Game.x86_64"
    root = shlex.quote(str(Path(__file__).parents[4]))
    executable.write_text(f'#!/bin/sh\nPYTHONPATH={root} exec {shlex.join(words)} "$@"\n')
    executable.chmod(0o755)
    return executable


def _frame(channel, payload):
    return uuid.UUID(channel).bytes_le + struct.pack("<i", len(payload)) + payload


def _statistics(call):
    """One statistic for each way to aggregate, and a frame on a channel that nobody knows."""
    frames = [
        _frame("a1d8f7b7-cec8-50f9-b78b-d3e165a78520", struct.pack(f"<i{len(name)}sfi", len(name), name, call, method))
        for method, name in enumerate([b"mean", b"latest", b"sum", b"histogram"])
    ]
    return b"".join(frames) + _frame("12345678-1234-5678-1234-567812345678", b"?")


def _read_frames(data):
    while data:
        end = 20 + struct.unpack_from("<i", data, 16)[0]
        yield [str(uuid.UUID(bytes_le=data[:16])), data[20:end].hex()]
        data = data[end:]


def _read_actions(order):
    actions = {}
    for entry in map(wire.fields, order.get(1, [])):
        found = actions[entry[1][0].decode()] = []
        for action in map(wire.fields, wire.fields(entry[2][0]).get(1, [])):
            found.append((wire.read_reals(action, 6), wire.read_numbers(action, 7)))
            assert wire.read_reals(action, 1) == found[-1][0] + found[-1][1], "old players need the legacy field"
    return actions


def _encode(records):
    if isinstance(records, bytes):
        return records
    infos = [wire.agent_info(**{key: value for key, value in each.items() if key != "seen"}) for each in records]
    return b"".join(wire.block(1, info) for info in infos)


def _plain(records):
    return [{key: value for key, value in each.items() if key != "observations"} for each in records]


def _misbehave(fault, call):
    print(f"stand-in: about to {fault}", flush=True)
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "hang":
        time.sleep(600)
    elif fault in ("quit", "garble"):
        call(_CLOSING if fault == "quit" else b"\xff\xff\xff")
    sys.exit(3)


def _run(args, call, note):
    name, *options = args.scene
    version = SCENES[name](0, *options).package_version
    capabilities = wire.block(8, b"".join(wire.number(field, True) for field in range(1, 8)))
    hello = wire.block(1, "StandIn") + wire.block(2, args.version) + wire.block(7, version) + capabilities
    reply = call(_OK + wire.block(2, wire.block(2, hello)))
    if reply is None:
        return
    settings = wire.fields(reply[2][0])
    assert 4 in settings, "the capabilities are missing"
    seed = settings.get(1, [0])[0]
    note(seed=seed, areas=settings.get(5, [0])[0])
    scene, described, calls = SCENES[name](seed, *options), set(), 0
    reply, play = call(_OK), None
    while reply is not None:
        order = wire.fields(reply[1][0])
        reset = order.get(4) == [1]
        actions = {} if args.deaf else _read_actions(order)
        note(reset=reset, actions=actions, frames=list(_read_frames(order.get(5, [b""])[0])))
        play = scene.play() if reset else play
        records, calls = play.send(None if reset else actions), calls + 1
        if calls == args.after:
            _misbehave(args.fault, call)
        if args.journal and not any(isinstance(each, bytes) for each in records.values()):
            note(records={name: _plain(each) for name, each in records.items()})
        new = [name for name, each in records.items() if each and name not in described]
        described.update(new)
        entries = [wire.block(1, name) + wire.block(2, _encode(records[name])) for name in sorted(described)]
        output = wire.block(1, b"".join(wire.block(2, entry) for entry in entries) + wire.block(3, _statistics(calls)))
        if new:
            output += wire.block(2, b"".join(wire.block(5, scene.brains[name]) for name in new))
        reply = call(_OK + wire.block(2, output))


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("scene", nargs="+")
    parser.add_argument("--mlagents-port", required=True)
    parser.add_argument("-logFile")
    parser.add_argument("--journal")
    parser.add_argument("--version", default="1.5.0")
    parser.add_argument("--fault", choices=["crash", "exit", "hang", "quit", "garble", "linger"])
    parser.add_argument("--after", type=int, default=-1, help="the call at which the fault strikes; 0 is before any")
    parser.add_argument("--deaf", action="store_true", help="do not decode the actions")
    args, _ = parser.parse_known_args()
    if args.logFile not in (None, "-"):
        sys.stdout = open(args.logFile, "w")  # noqa: SIM115
    print("stand-in: started", flush=True)

    def note(**entry):
        if args.journal:
            with open(args.journal, "a") as file:
                file.write(json.dumps({"pid": os.getpid(), **entry}) + "\n")

    child = subprocess.Popen(["sleep", "600"]).pid if args.fault == "linger" else None
    note(argv=sys.argv[1:], child=child, proxies=[name for name in os.environ if name.lower() == "http_proxy"])
    if args.after == 0:
        _misbehave(args.fault, None)

    import grpc

    channel = grpc.insecure_channel(f"localhost:{args.mlagents_port}", [("grpc.enable_http_proxy", 0)])
    exchange = channel.unary_unary("/communicator_objects.UnityToExternalProto/Exchange")

    def call(message):
        """The reply's UnityInput, or None if the trainer is closing."""
        reply = wire.fields(exchange(message))
        return wire.fields(reply[3][0]) if wire.fields(reply[1][0]).get(1) == [200] else None

    _run(args, call, note)
    note(dismissed=True)
    if args.fault == "linger":
        time.sleep(600)


if __name__ == "__main__":
    main()
