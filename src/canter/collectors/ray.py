"""Collecting on a Ray cluster. Only the way to reach a worker differs from the other collectors."""

import functools
import math
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from canter.collectors.multi import MultiCollector
from canter.collectors.setup import EnvSource
from canter.data.columns import Row
from canter.envs.base import Keywords
from canter.envs.rollout import Policy
from canter.errors import InputError, require
from canter.processes.process import usable_cores
from canter.processes.remote import Remote, Reply, describe_error, make_hosted

_CONNECT_SECONDS = 10.0
_PLACEMENTS = 3  # Tries at starting an actor.
_ray = functools.partial(require, "ray", "ray")


class _Host:
    """The Ray actor. It returns (True, reply), or (False, what went wrong)."""

    def call(self, method: str, value: Any, row: Row | None) -> tuple[bool, Reply | str]:
        try:
            return True, self._make(*value) if method == "make" else getattr(self.hosted, method)(value, row)
        except Exception as error:
            return False, describe_error(error)

    def _make(self, make: bytes, folders: list[str]) -> Reply:
        # The user's modules are found wherever the node shares the caller's files.
        sys.path += [folder for folder in folders if folder not in sys.path]
        self.hosted = make_hosted(make)
        return self.hosted.describe(), None

    def close(self) -> None:
        self.hosted.close()


class _Actor(Remote):
    def __init__(self, make: bytes, index: int, timeout: float | None, options: Keywords) -> None:
        super().__init__(index, f"Worker {index} (on Ray)", timeout)
        self._make, self._options, self._placements = make, {"num_cpus": 1, **options}, _PLACEMENTS
        self._place()

    def _place(self) -> None:
        self._placements -= 1
        self._actor = _ray().remote(_Host).options(**self._options).remote()
        self._answer = self._actor.call.remote("make", (self._make, list(map(os.path.abspath, sys.path))), None)

    def _placed_again(self) -> bool:
        """Until its health checks fail, Ray keeps sending new actors to a dead node. That is no new fault."""
        if self._placements:
            try:
                _ray().get(self._answer)
            except _ray().exceptions.RayActorError:
                self._place()
                return True
            except _ray().exceptions.RayError:
                pass  # `receive` reports it.
            self._placements = 0
        return False

    def send(self, method: str, value: object = None, row: Row | None = None) -> None:
        self._answer = self._actor.call.remote(method, value, row)
        self._expect(self.timeout)

    def receive(self) -> Reply:
        self.busy = False
        try:
            succeeded, reply = _ray().get(self._answer, timeout=min(self.timeout, 1e6))
        except _ray().exceptions.RayError as error:
            raise self.error(f"was lost. Ray says: {error}") from error
        if not succeeded:
            raise self.error(reply)
        return reply

    @classmethod
    def ready(cls, remotes: Sequence["_Actor"], seconds: float) -> list["_Actor"]:
        answers = [remote._answer for remote in remotes]
        _ray().wait(answers, timeout=seconds)
        found, _ = _ray().wait(answers, num_returns=len(answers), timeout=0)
        return [remote for remote in remotes if remote._answer in found and not remote._placed_again()]

    @classmethod
    def close_all(cls, remotes: Sequence["_Actor"], seconds: float) -> None:
        ray = _ray()
        if ray.is_initialized():  # Or else they have gone with it, and a call would start it again.
            closing = [remote._actor.close.remote() for remote in remotes]
            ray.wait(closing, num_returns=len(closing), timeout=seconds)
            for remote in remotes:
                ray.kill(remote._actor)


def _check_reachable(address: str) -> None:
    """Ray itself keeps trying for minutes."""
    if address in ("local", "auto"):
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it must be HOST:PORT, ray://HOST:PORT, auto or local")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach Ray at {address!r}: {error}.") from error


class RayCollector(MultiCollector):
    """`MultiAsyncCollector`, or with `sync` `MultiSyncCollector`, whose workers are Ray actors.

    It joins the cluster at `address`. Given none, it uses the Ray that this process is connected to,
    or starts a local one. `ray_init_config` goes to `ray.init`, and `remote_configs`, one for all or one
    for each, to the actors' own options. `num_collectors` is another name for `num_workers`, and `options` are the
    other collectors' keywords. Every node needs Canter and whatever the env imports.
    """

    # The connection that a collector made, if one did. The last of its users closes it.
    _address: str | None = None
    _users = 0

    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: Policy | None = None,
        *,
        sync: bool = False,
        address: str | None = None,
        num_collectors: int | None = None,
        ray_init_config: Mapping[str, Any] | None = None,
        remote_configs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        for name in ("use_buffers", "mp_start_method"):
            if name in options:
                raise TypeError(f"RayCollector takes no {name}, which is for worker processes.")
        if num_collectors is not None and options.setdefault("num_workers", num_collectors) != num_collectors:
            raise ValueError("num_collectors is another name for num_workers. Give only one.")
        self._sync, self._remote_configs, self._holds_ray = sync, remote_configs or {}, False
        self._init_config = {**(ray_init_config or {}), **({"address": address} if address else {})}
        super().__init__(create_env_fn, policy, **options)

    def _open(self) -> None:
        configs = self._remote_configs
        self._configs = [configs] * self.num_workers if isinstance(configs, Mapping) else list(configs)
        if len(self._configs) != self.num_workers:
            raise ValueError(f"{self.num_workers} workers need as many remote_configs, not {len(self._configs)}.")
        connected = _ray().is_initialized()
        if not connected:
            self._connect()
        elif (address := self._init_config.get("address", "auto")) not in ("auto", RayCollector._address):
            present = _ray().get_runtime_context().gcs_address
            if address != present:
                raise InputError(f"This process is connected to the Ray at {present}, so it cannot use {address!r}.")
        if RayCollector._users or not connected:
            RayCollector._users += 1
            self._holds_ray = True
        super()._open()

    def _connect(self) -> None:
        config = dict(self._init_config)
        address = config["address"] = config.get("address") or os.environ.get("RAY_ADDRESS") or "local"
        if address.startswith("ray://"):
            require("grpc", "ray")  # Ray alone does not install it.
        _check_reachable(address)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if address == "local":
            cpus = math.ceil(sum(options.get("num_cpus", 1) for options in self._configs))
            config = {"include_dashboard": False, "num_cpus": max(cpus, usable_cores()), **config}
        try:
            _ray().init(**config)
        except ConnectionError as error:
            raise InputError(f"Cannot reach Ray at {address!r}: {error}") from error
        RayCollector._address = address

    def _start(self, index: int) -> Remote:
        return _Actor(self._makers[index], index, self.timeout, self._configs[index])

    def _stop(self, seconds: float) -> None:
        try:
            super()._stop(seconds)
        finally:
            if self._holds_ray:
                self._holds_ray = False
                RayCollector._users -= 1
                if not RayCollector._users:
                    RayCollector._address = None
                    _ray().shutdown()
