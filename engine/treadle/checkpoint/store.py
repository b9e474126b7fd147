"""Where a checkpoint's files are: a folder, or a hub repository behind the Hugging Face cache."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from treadle.checkpoint.files import HubUnreachableError, read_json, reading
from treadle.errors import CheckpointError
from treadle.events import OnLoading

# owner/model, then @branch, then :Q4_0 or /file.gguf
HUB_NAME = re.compile(
    r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<branch>\w[\w.-]*))?"
    r"(:(?P<tag>\w[\w.-]*)|/(?P<file>(\w[\w.-]*/)*\w[\w.-]*\.gguf))?",
    re.ASCII,
)
NUMBERED_PART = re.compile(r"(.*)-\d{5}-of-(00\d{3})(\.\w+)")


class Store:
    """A folder. `gguf` is the file that was asked for, or a quantisation that its name ends with."""

    def __init__(self, path: Path, gguf: str | None = None):
        self.path, self.gguf = path, gguf

    def fetch(self, required: Sequence[str], optional: Sequence[str] = ()) -> Path:
        """The folder that now holds every one of these files that the checkpoint has."""
        return self.path

    def first(self, names: Sequence[str]) -> str | None:
        """Fetches one of some alternatives. One that is at hand comes before any that is not."""
        at_hand = (name for name in names if (self.path / name).exists())
        return next(at_hand, None) or next((n for n in names if (self.fetch([n]) / n).exists()), None)

    def find(self, matches: Callable[[str], object]) -> list[str]:
        """Names files without fetching them. Again, those at hand come first."""
        paths = [*self.path.glob("*"), *self.path.glob("*/*.gguf")]
        return _matching((path.relative_to(self.path).as_posix() for path in paths), matches)


class CachedRepository(Store):
    """Asks the hub only about files that the cache neither holds nor knows to be absent.

    The cache is read directly because importing the hub's client takes longer than opening a model.
    """

    def __init__(self, name: str, branch: str, gguf: str | None, on_loading: OnLoading):
        from huggingface_hub import constants

        self._name, self._branch = name, branch
        self._on_loading = on_loading
        self._cache = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
        self._ref = self._cache / "refs" / branch
        # Held from here on, so that the weights come from the same commit as the config.
        self._commit = self._ref.read_text().strip() if self._ref.is_file() else ""
        if re.fullmatch("[0-9a-f]{40}", branch):  # the hub's client keeps no ref for a commit
            self._commit = branch
        super().__init__(self._cache / "snapshots" / (self._commit or branch), gguf)

    def fetch(self, required: Sequence[str], optional: Sequence[str] = ()) -> Path:
        if wanted := [name for name in (*required, *optional) if self._lacks(name)]:
            try:
                self._download(wanted)
            except HubUnreachableError:
                # A cache that another tool filled may not record which files the repository lacks.
                if any(name in required or name in self._listing() for name in wanted):
                    raise
        return self.path

    def find(self, matches: Callable[[str], object]) -> list[str]:
        return super().find(matches) or _matching(self._listing() or self._look_up(), matches)

    def _lacks(self, name: str) -> bool:
        if not self._commit:
            return True
        if (self.path / name).exists() or self._absence(name).exists():
            return False
        listing = self._listing()
        return not listing or name in listing

    def _listing(self) -> set[str]:
        """The repository's files, where the hub's client has recorded them."""
        return set(read_json(self._cache / "trees" / f"{self._commit}.json", optional=True).get("files", ()))

    def _absence(self, name: str) -> Path:
        return self._cache / ".no_exist" / self._commit / name

    def _look_up(self) -> set[str]:
        from treadle.checkpoint import hub

        self._commit, files = hub.look_up(self._name, self._commit or self._branch)
        self.path = self._cache / "snapshots" / self._commit
        if not self._ref.exists():
            with reading(self._ref):
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                self._ref.write_text(self._commit)
        return files

    def _download(self, names: list[str]) -> None:
        from treadle.checkpoint import hub

        listing = self._look_up()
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
            return Store(path)
        if path.suffix.lower() == ".gguf" and path.is_file():
            return Store(path.parent, path.name)
        parts = HUB_NAME.fullmatch(model)
        # A repository's name may end in .gguf too, but not where there is a folder to hold such a file.
        if path.suffix.lower() == ".gguf" and path.parent.is_dir():
            raise CheckpointError(f"{path} is missing")
        if path.exists() or not parts:
            raise CheckpointError(
                f"{model!r} is neither a model's folder, a .gguf file, nor a hub name such as owner/model"
            )
        gguf = parts["file"] or parts["tag"]
        return CachedRepository(parts["name"], parts["branch"] or "main", gguf, on_loading)


def all_parts(name: str) -> list[str]:
    """x-00002-of-00003.y stands for all three."""
    if numbered := NUMBERED_PART.fullmatch(name):
        stem, count, suffix = numbered.groups()
        return [f"{stem}-{part:05}-of-{count}{suffix}" for part in range(1, int(count) + 1)] or [name]
    return [name]


def fetch_parts(store: Store, names: Iterable[str]) -> list[Path]:
    parts = sorted({part for name in names for part in all_parts(name)})
    folder = store.fetch(parts)
    return [folder / part for part in parts]


def _matching(names: Iterable[str], matches: Callable[[str], object]) -> list[str]:
    # macOS leaves a hidden twin of each file on some disks.
    visible = (name for name in names if not Path(name).name.startswith("."))
    return sorted(name for name in visible if matches(name))
