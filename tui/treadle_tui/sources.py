"""Where a run's jobs go: to an engine in this process, to a server, or to replicas."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer
from msgspec.structs import asdict

from treadle.errors import OptionError
from treadle.events import Source
from treadle.network.remote.address import base_url
from treadle.network.system import KEY_VARIABLE, require
from treadle.options import DEFAULT_MODEL, Options
from treadle.worker import Worker

MOST_REPLICAS = 1024


def _flag(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Other engines", show_default=False, **settings)


Url = Annotated[
    str | None, _flag(f"Send the jobs to this OpenAI-compatible server, with the key in {KEY_VARIABLE}.")
]
ReplicaCount = Annotated[int | None, _flag("Run N engines, in Ray.", min=1, max=MOST_REPLICAS, metavar="N")]
RayAddress = Annotated[str | None, _flag("Put them on this Ray cluster. By default, on this computer.")]


@dataclass(frozen=True)
class Destination:
    url: str | None = None
    replicas: int | None = None
    ray_address: str | None = None

    def source(self, model: str, options: Options) -> Source:
        """For a server, `model` may be "", which takes the first that it lists."""
        if self.url:
            from treadle.network.remote.source import Remote

            return Remote(self.url, model or None, options.seed)
        if self.replicas:
            from treadle.network.replicas.cluster import RayCluster
            from treadle.network.replicas.source import Replicas

            return Replicas(model, options, self.replicas, RayCluster(self.ray_address))
        return Worker(model, options)

    def model(self, given: str | None) -> str:
        return given or ("" if self.url else DEFAULT_MODEL)


def destination(
    url: str | None, replicas: int | None, ray_address: str | None, options: Options
) -> Destination:
    if ray_address is not None and not replicas:
        raise OptionError("--ray-address needs --replicas")
    if url is None:
        if replicas:
            require("ray", "--replicas", "ray")
        return Destination(None, replicas, ray_address)
    if replicas:
        raise OptionError("--url and --replicas are two places to run the jobs; choose one")
    for name, usual in asdict(Options()).items():
        if name != "seed" and getattr(options, name) != usual:
            raise OptionError(f"--{name.replace('_', '-')} sets up Treadle's own engine, and --url uses none")
    return Destination(base_url(url))
