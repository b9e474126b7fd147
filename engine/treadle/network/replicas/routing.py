"""Which replica gets a job: the one that has seen most of its prompt, within a fair share of the load."""

from array import array
from collections.abc import Mapping, Sequence

import msgspec
import xxhash

from treadle.request import Request, Unreadable

Prefix = tuple[int, ...]  # a hash of the first block, of the first two, and so on

BLOCK_BYTES = 64  # about 16 tokens, which is the least that an engine waits for
MOST_BLOCKS = 512
BLOCKS_REMEMBERED = 200_000  # for each replica
SLACK_JOBS = 2  # above its share, so that a small group stays together


def prefix_of(request: Request | Unreadable) -> Prefix:
    """From the text, so that no tokenizer is needed here. Under another adapter it is another prefix."""
    if isinstance(request, Unreadable):
        return ()
    if request.token_ids is not None:
        content = array("I", (token & 0xFFFFFFFF for token in request.token_ids)).tobytes()
    else:
        content = msgspec.json.encode([request.system, request.messages or request.prompt])
    digest = xxhash.xxh3_64(msgspec.json.encode(request.lora))
    hashes = []
    for end in range(BLOCK_BYTES, min(len(content), BLOCK_BYTES * MOST_BLOCKS) + 1, BLOCK_BYTES):
        digest.update(content[end - BLOCK_BYTES : end])
        hashes.append(digest.intdigest())
    return tuple(hashes)


class Router:
    def __init__(self) -> None:
        self._seen: dict[int, dict[int, None]] = {}  # by replica, with the least recent block first

    def place(self, prefixes: Sequence[Prefix], loads: Mapping[int, int]) -> list[int]:
        """A replica for each job. `loads` has every replica that is alive, with its number of jobs."""
        loads = dict(loads)
        most = -(-(sum(loads.values()) + len(prefixes)) // len(loads)) + SLACK_JOBS
        places = [0] * len(prefixes)
        # In this order a group is placed whole before the next begins, however the file mixed them.
        for index in sorted(range(len(prefixes)), key=prefixes.__getitem__):
            prefix = prefixes[index]
            with_room = (replica for replica, load in loads.items() if load < most)
            places[index] = best = max(with_room, key=lambda each: (self._known(each, prefix), -loads[each]))
            loads[best] += 1
            self.remember(best, prefix)
        return places

    def remember(self, replica: int, prefix: Prefix) -> None:
        seen = self._seen.setdefault(replica, {})
        for block in reversed(prefix):  # a prefix is forgotten from its end
            seen.pop(block, None)
            seen[block] = None
        if len(seen) > BLOCKS_REMEMBERED:
            self._seen[replica] = dict.fromkeys(list(seen)[BLOCKS_REMEMBERED // 4 :])

    def forget(self) -> None:
        self._seen.clear()

    def _known(self, replica: int, prefix: Prefix) -> int:
        seen = self._seen.get(replica, {})
        return next((index for index, block in enumerate(prefix) if block not in seen), len(prefix))
