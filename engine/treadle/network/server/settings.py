"""How a server is set up, and the limits that keep one client from holding up the others."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from treadle.options import Options

MAX_BODY_BYTES = 4 << 20
MAX_SAMPLES = 128
MAX_TOP_LOGPROBS = 20
MAX_ENDLESS_TOKENS = 65_536
# The engine compiles these between steps, or scans them at every token.
MAX_CONTROL_BYTES = 64 << 10
MAX_COMPILE_S = 0.2
MAX_ITEMS = {"stop": 64, "dry_sequence_breakers": 64, "banned_strings": 256}
# How long a client may take to send its body, and to read the rest of an answer that is complete.
PATIENCE_S = 60.0


class Settings(Struct, frozen=True, kw_only=True):
    model: str
    options: Options = Options()
    name: str | None = None  # what clients call the model
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes a free one
    api_key: str | None = None
    max_queue: int = 2048  # jobs, running or waiting
    adapters: Mapping[str, str] = {}  # names -> folders
    defaults: Mapping[str, Any] = {}  # request fields

    @property
    def served_name(self) -> str:
        return self.name or self.model
