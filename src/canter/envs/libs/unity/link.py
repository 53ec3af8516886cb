"""The conversation with one Unity process. Unity dials in, and waits in each call for the reply."""

import contextlib
import os
import queue
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from canter.data.datasets.unity.wire import Message, messages, parse
from canter.envs.libs.unity.player import Player
from canter.errors import CanterError, InputError, require

if TYPE_CHECKING:
    from grpc import Server

_VERSION = "1.5.0"
_CARRY_ON, _CLOSING = 200, 400
_POLL_SECONDS = 0.05


class UnityError(CanterError, RuntimeError):
    """Unity ended, fell silent, or sent what cannot be used."""


class _DaemonThreads:
    """An executor for gRPC. Python would wait at exit for a thread pool's, which holds Unity's call open."""

    def submit(self, function: Callable[..., object], *args: object, **kwargs: object) -> Future[object]:
        future: Future[object] = Future()
        threading.Thread(target=lambda: future.set_result(function(*args, **kwargs)), daemon=True).start()
        return future


def _bind(host: str, port: int) -> int:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        if os.name != "nt":  # There it would share a port that is in use. Elsewhere it ignores a closed connection.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((host, port))
        return probe.getsockname()[1]


def _serve(handle: Callable[..., bytes], port: int | None) -> tuple["Server", int]:
    """A server on each address that "localhost" may stand for, and on no other."""
    grpc = require("grpc", "unity")
    hosts = ["127.0.0.1"]
    with contextlib.suppress(OSError):
        _bind("::1", 0)
        hosts.append("::1")
    methods = {"Exchange": grpc.unary_unary_rpc_method_handler(handle)}
    handlers = [grpc.method_handlers_generic_handler("communicator_objects.UnityToExternalProto", methods)]
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
    for _ in range(1 if port else 5):  # Another process may take a free port first.
        server = grpc.server(_DaemonThreads(), handlers, options=options)
        try:
            chosen = port or 0
            for host in hosts:
                chosen = _bind(host, chosen)
            for host in hosts:
                server.add_insecure_port(f"[{host}]:{chosen}" if ":" in host else f"{host}:{chosen}")
        except (OSError, RuntimeError) as error:
            server.stop(None)
            reason = getattr(error, "strerror", None) or "it is in use"
        else:
            server.start()
            return server, chosen
    raise InputError(f"Cannot listen for Unity on {f'port {port}' if port else 'a free port'}: {reason}.")


class Link:
    """Listens, then launches `executable`, or without one is ready for the Editor. Any failure closes it."""

    def __init__(
        self,
        executable: Path | None,
        port: int | None,
        arguments: Sequence[str],
        log_folder: Path | None,
        timeout: float,
    ) -> None:
        self._messages, self._timeout = messages(), timeout
        self._name = "The Unity Editor" if executable is None else f"The Unity player {executable.name}"
        self._goodbye = self._messages.UnityMessage(header={"status": _CLOSING}).SerializeToString()
        self._calls: queue.SimpleQueue[tuple[bytes, queue.SimpleQueue[bytes]]] = queue.SimpleQueue()
        self._reply: queue.SimpleQueue[bytes] | None = None  # Where the call in hand waits.
        self._lock, self.closed = threading.Lock(), False
        self._player: Player | None = None
        self._failed = self._connected = False
        self.package_version = ""
        self._server, self.port = _serve(self._handle, port)
        try:
            self._player = None if executable is None else Player(executable, self.port, arguments, log_folder)
        except BaseException:
            self.close()
            raise

    def _handle(self, request: bytes, context: object) -> bytes:
        reply: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        with self._lock:
            if self.closed:
                return self._goodbye
            self._calls.put((request, reply))
        return reply.get()

    def shake_hands(self, seed: int, num_areas: int) -> None:
        """Afterwards, Unity waits for a reset."""
        hello = self.receive().rl_initialization_output
        self.package_version, version = hello.package_version, hello.communication_version
        if version.partition(".")[0] != _VERSION.partition(".")[0]:
            self.fail(f"speaks version {version or 'unknown'} of the ML-Agents protocol, and Canter speaks {_VERSION}")
        message = self.message()
        answer = message.unity_input.rl_initialization_input
        answer.seed, answer.num_areas, answer.communication_version = seed, num_areas, _VERSION
        # Not a version number, which some of Unity's packages would compare with the versions of their own trainer.
        answer.package_version = "canter"
        for capability in answer.capabilities.DESCRIPTOR.fields:
            setattr(answer.capabilities, capability.name, True)
        self.send(message)
        self.receive()
        self._connected = True

    def message(self) -> Message:
        return self._messages.UnityMessage(header={"status": _CARRY_ON})

    @property
    def waiting(self) -> bool:
        """Whether Unity is waiting for a reply."""
        return self._reply is not None

    def send(self, message: Message) -> None:
        if self._reply is None:
            raise UnityError("The Unity env is closed." if self.closed else "A step was cut short. Reset the env.")
        reply, self._reply = self._reply, None
        reply.put(message.SerializeToString())

    def receive(self) -> Message:
        """The output in Unity's next call."""
        if self.closed:
            raise UnityError("The Unity env is closed.")
        # Counted in polls, not by the clock, so that time spent suspended is not held against Unity.
        polls = 0
        while self._reply is None:
            try:
                data, self._reply = self._calls.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                polls += 1
                if self._player is not None and (fate := self._player.fate()):
                    self.fail(fate if self._connected else f"{fate} before it connected")
                if polls * _POLL_SECONDS >= self._timeout:
                    self._time_out()
        try:
            message = parse("UnityMessage", data)
        except ValueError as error:
            self.reject(error)
        if message.header.status != _CARRY_ON:
            self.fail("closed the connection")
        return message.unity_output

    def _time_out(self) -> NoReturn:
        if self._connected:
            self.fail(f"sent nothing for {self._timeout:g} s. Check that its agents ask for decisions")
        hint = "Press Play" if self._player is None else "Check that an agent's Behavior Type is Default"
        self.fail(f"did not connect to port {self.port} within {self._timeout:g} s. {hint}")

    def reject(self, error: ValueError) -> NoReturn:
        self.fail(f"sent a message that cannot be read: {error}")

    def fail(self, what: str) -> NoReturn:
        log = "" if self._player is None else f" {self._player.log_tail()}"
        self._failed = True
        self.close()
        raise UnityError(f"{self._name} {what}.{log}")

    def dismiss(self) -> None:
        """Tell Unity to quit, in reply to this call or its next."""
        with self._lock:
            self.closed = True
        if self._reply is not None:
            self._reply.put(self._goodbye)
            self._reply = None
        while not self._calls.empty():
            self._calls.get()[1].put(self._goodbye)

    def close(self) -> None:
        self.dismiss()
        (player, self._player), (server, self._server) = (self._player, None), (self._server, None)
        try:
            if player is not None:
                player.close(patient=self._connected and not self._failed)
        finally:
            if server is not None:
                server.stop(grace=1).wait(2)
