"""Where a checkpoint's files are: a folder, or a hub repository behind the Hugging Face cache."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from treadle.checkpoint.files import HubUnreachableError, read_json, reading
from treadle.errors import CheckpointError
from treadle.events import OnLoading

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Store(Protocol):
    def fetch(self, required: Sequence[str], optional: Sequence[str] = ()) -> Path:
        """The folder that now holds every one of these files that the checkpoint has."""
        ...


class Folder:
    def __init__(self, path: Path):
        self._path = path

    def fetch(self, required: Sequence[str], optional: Sequence[str] = ()) -> Path:
        return self._path


class CachedRepository:
    """Asks the hub only about files that the cache neither holds nor knows to be absent.

    The cache is read directly because importing the hub's client takes longer than opening a model.
    """

    def __init__(self, name: str, on_loading: OnLoading):
        from huggingface_hub import constants

        self._name = name
        self._on_loading = on_loading
        self._cache = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
        main = self._cache / "refs" / "main"
        # Held from here on, so that the weights come from the same commit as the config.
        self._commit = main.read_text().strip() if main.is_file() else ""

    def fetch(self, required: Sequence[str], optional: Sequence[str] = ()) -> Path:
        if wanted := [name for name in (*required, *optional) if self._lacks(name)]:
            try:
                self._download(wanted)
            except HubUnreachableError:
                # A cache that another tool filled may not record which files the repository lacks.
                if any(name in required or name in self._listing() for name in wanted):
                    raise
        return self._cache / "snapshots" / self._commit

    def _lacks(self, name: str) -> bool:
        if not self._commit:
            return True
        if (self._cache / "snapshots" / self._commit / name).exists() or self._absence(name).exists():
            return False
        listing = self._listing()
        return not listing or name in listing

    def _listing(self) -> set[str]:
        """The repository's files, where the hub's client has recorded them."""
        return set(read_json(self._cache / "trees" / f"{self._commit}.json", optional=True).get("files", ()))

    def _absence(self, name: str) -> Path:
        return self._cache / ".no_exist" / self._commit / name

    def _download(self, names: list[str]) -> None:
        from treadle.checkpoint import hub

        self._commit, listing = hub.look_up(self._name, self._commit or None)
        hub.download(self._name, self._commit, [name for name in names if name in listing], self._on_loading)
        # The markers only save a question next time, so a read-only cache does without them.
        with suppress(OSError):
            for name in set(names) - listing:
                self._absence(name).parent.mkdir(parents=True, exist_ok=True)
                self._absence(name).touch()


def locate(model: str, on_loading: OnLoading) -> Store:
    with reading(Path(model), RuntimeError):  # a name too long for a path, or an unknown ~user
        path = Path(model).expanduser()
        if model and path.is_dir():
            return Folder(path)
        if path.exists() or not HUB_NAME.fullmatch(model):
            raise CheckpointError(f"{model!r} is neither a model's folder nor a hub name such as owner/model")
        return CachedRepository(model, on_loading)
