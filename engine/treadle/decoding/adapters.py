"""The LoRA adapters that jobs name, each loaded once for as long as its files stay the same."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from treadle.backends.batch import Backend
from treadle.checkpoint import Tensors
from treadle.checkpoint.adapter import Adapter
from treadle.errors import CheckpointError, RequestError

KEPT_WITHOUT_JOBS = 4


@dataclass(frozen=True)
class BoundAdapter:
    key: str
    weights: object


class Adapters:
    def __init__(self, backend: Backend, tensors: Tensors):
        self._backend = backend
        self._tensors = tensors
        self._loaded: WeakValueDictionary[object, BoundAdapter] = WeakValueDictionary()
        self._recent: deque[BoundAdapter] = deque(maxlen=KEPT_WITHOUT_JOBS)

    def load(self, folder: str, scale: float) -> BoundAdapter:
        try:
            path = Path(folder).expanduser()
            stats = {file.name: file.stat() for file in path.glob("adapter_*")}
            version = sorted(
                (name, each.st_ino, each.st_ctime_ns, each.st_size) for name, each in stats.items()
            )
            name = (path.resolve(), scale, *version)
            if not (bound := self._loaded.get(name)):
                adapter = Adapter.open(path, self._tensors, scale)
                bound = self._loaded[name] = BoundAdapter(adapter.key, self._backend.bind(adapter))
                self._recent.append(bound)
        except (CheckpointError, OSError, RuntimeError, ValueError) as error:
            raise RequestError(f"`lora`: {error}") from None
        return bound
