"""What serving and calling a server both need from this computer."""

import ipaddress
import resource
from contextlib import suppress
from importlib.util import find_spec

from treadle.errors import OptionError

KEY_VARIABLE = "TREADLE_API_KEY"
OPEN_FILES = 10240  # the most that macOS allows by default


def require(extra: str, feature: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise OptionError(
            f"{feature} needs {', '.join(missing)}: pip install '.[{extra}]' in Treadle's clone"
        )


def is_loopback(host: str) -> bool:
    """No name is looked up, since whoever owns one decides where it leads."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def checked_key(key: str | None) -> str | None:
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise OptionError("the API key has characters that an HTTP header cannot carry")
    return key or None


def allow_many_connections() -> None:
    """Each takes a file descriptor, and a shell often allows only 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
