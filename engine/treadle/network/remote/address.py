"""A server's address, and the key that may be sent there."""

import os
import re
from urllib.parse import urlsplit

from treadle.errors import OptionError
from treadle.network.system import KEY_VARIABLE, checked_key, is_loopback


def base_url(url: str) -> str:
    """What comes before `/models`. The message never quotes the URL, in case it holds a secret."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        valid = parts.scheme in {"http", "https"} and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise OptionError("--url: expected an address such as http://127.0.0.1:8000")
    if "@" in parts.netloc or parts.query:
        raise OptionError(f"--url is recorded, so it takes no password or query; put a key in {KEY_VARIABLE}")
    path = re.sub(r"/((chat/)?completions|models)$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def key_for(url: str) -> str | None:
    """OpenAI's variable is often set for other programs, so it goes to no stranger."""
    host = urlsplit(url).hostname or ""
    openai = urlsplit(os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com")
    trusted = is_loopback(host) or urlsplit(url)[:2] == openai[:2]
    return checked_key(
        os.environ.get(KEY_VARIABLE) or (os.environ.get("OPENAI_API_KEY") if trusted else None)
    )
