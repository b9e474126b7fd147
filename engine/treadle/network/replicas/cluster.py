"""Starts or joins a Ray cluster, and puts an engine in each of its actors."""

import faulthandler
import logging
import os
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol
from unittest.mock import patch

from msgspec.structs import replace

from treadle.backends.host import usable_threads
from treadle.errors import OptionError
from treadle.events import Event
from treadle.network.replicas.actor import Actor, Command
from treadle.options import Options

# `Actor.exchange`, from afar. It raises `ConnectionError` once the actor is dead.
Link = Callable[[list[Command]], Awaitable[tuple[list[Event], float]]]

STDERR = 2
OBJECT_STORE_BYTES = 256 << 20  # only events pass through it
_QUIET: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
_LOCAL = {
    # Despite its name this works on Linux too: Ray binds to loopback, and looks for no outside address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` it would copy the working folder for each actor
    "RAY_AUTH_MODE": "token",  # or any user of this computer could run code in it
}


class Cluster(Protocol):
    def start(self, model: str, options: Options, count: int) -> list[Link]: ...

    def stop(self) -> None: ...


class RayCluster:
    """With no address it is a new one, on this computer alone."""

    def __init__(self, address: str | None = None):
        self._address = address
        if not faulthandler.is_enabled():  # or Ray would ask the dashboard's standard error for a descriptor
            faulthandler.enable(STDERR, all_threads=False)
        # Ray reads these when it is imported, and its processes inherit them.
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        if address is None:
            os.environ.update(_LOCAL, RAY_AUTH_TOKEN=secrets.token_hex(32))

    def start(self, model: str, options: Options, count: int) -> list[Link]:
        import ray
        from ray._private import state

        if self._address is None:
            _start_locally(count)
        else:
            try:
                ray.init(self._address, **_QUIET)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise OptionError(f"--ray-address: {error}") from None
        # An actor that asked for what another program holds would wait for ever.
        resources = state.available_resources_per_node if self._address else state.total_resources_per_node
        needs = share_of(list(resources().values()), count, options)  # type: ignore[no-untyped-call]
        threads = options.threads or max(1, usable_threads() // count if self._address is None else needs[0])
        actor = ray.remote(Actor).options(
            num_cpus=needs[0], num_gpus=needs[1], scheduling_strategy="SPREAD", enable_task_events=False
        )
        options = replace(options, threads=threads)
        return [partial(_exchange, actor.remote(model, options)) for _ in range(count)]

    def stop(self) -> None:
        """The actors end with the connection that made them."""
        import ray

        ray.shutdown()


def share_of(nodes: list[dict[str, float]], count: int, options: Options) -> tuple[int, float]:
    """The cores and GPUs for each of `count` replicas: the most with which all of them fit on the nodes."""
    gpus = 0 if options.device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    if options.device == "cuda" and not gpus:
        raise OptionError("--device cuda: Ray has no GPU free")
    if gpus:  # the GPUs decide where they go
        return 0, int(100 / -(-count // gpus)) / 100
    cores = [int(node.get("CPU", 0)) for node in nodes]
    most = max(cores, default=0)
    for each in range(min(options.threads or most, most), 0, -1):
        if sum(total // each for total in cores) >= count:
            return each, 0
    raise OptionError(f"--replicas {count}: the cluster has only {sum(cores)} cores free")


def _start_locally(count: int) -> None:
    import ray

    # Even with its dashboard and its statistics off, the API server asks clouds' metadata addresses which
    # cloud this is. No option stops that, and nothing here needs the server. So does a search for TPUs.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_cpus=count,  # Ray starts a process for each
            resources={"TPU": 0},
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            **_QUIET,
        )


async def _exchange(actor: Any, commands: list[Command]) -> tuple[list[Event], float]:
    from ray.exceptions import RayError

    try:
        reply: tuple[list[Event], float] = await actor.exchange.remote(commands)
    except RayError as error:
        raise ConnectionError(str(error).strip().partition("\n")[0]) from None
    return reply
