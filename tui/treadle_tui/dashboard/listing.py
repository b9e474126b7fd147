"""Which jobs the table lists, and in what order. A change to one job costs a binary search."""

import time
from array import array
from bisect import bisect_left
from copy import copy
from typing import get_args

from treadle.events import FinishReason
from treadle_tui.board import Board
from treadle_tui.ranks import ORDERS, ByJob, Sparse
from treadle_tui.serve_board import ServeBoard

_FINISHED = frozenset(get_args(FinishReason))
_STAGES = {name: {name} for name in ("waiting", "prefill", "generating", "paused", *_FINISHED)} | {
    "running": {"prefill", "generating"},
    "done": _FINISHED - {"error", "cancelled"},
    "failed": {"error"},
}
# Up to this many jobs, Python sorts them faster than numpy is imported.
FEW_JOBS = 10_000


class Listing:
    """That of a run, in arrays, since it may have millions of jobs."""

    _listed: ByJob[int]
    _ranks: ByJob[float]  # as each job is filed, until it is filed again

    def __init__(self, board: Board):
        self.order = ORDERS[0]
        self.reversed = False
        self.query = ""
        self._board = board
        self._oldest_unfinished = 1
        self.filter("")
        board.on_move, board.on_growth = self._refile, self._grow

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> int:
        return self._numbers[-1 - index if self.reversed else index]

    def __contains__(self, number: int) -> bool:
        return bool(self._numbers and self._listed[number])

    def index(self, number: int) -> int:
        """Where the job is, or would be if the filter let it through."""
        return self._shown_at(self._find(self._ranks[number], number)) if self._numbers else 0

    def running_at(self) -> int:
        """Where the running jobs begin."""
        board = self._board
        if self.order != "number":
            return self._shown_at(self._find(board.ranks.first_unfinished(self.order), 0))
        while self._oldest_unfinished < board.total and board.stage_of[self._oldest_unfinished] in _FINISHED:
            self._oldest_unfinished += 1
        return self.index(self._oldest_unfinished)

    def sort(self, order: str) -> None:
        self.order = order
        self._ranks = copy(self._board.ranks.columns[order])
        self._file_all()

    def _file_all(self) -> None:
        assert isinstance(self._listed, bytearray) and isinstance(self._ranks, array)
        if len(self._listed) <= FEW_JOBS or self._board.stages["waiting"] == self._board.total:
            listed = (number for number, flag in enumerate(self._listed) if flag)
            self._numbers = array("i", sorted(listed, key=self._ranks.__getitem__))
            return
        import numpy as np

        numbers = np.flatnonzero(np.frombuffer(self._listed, np.uint8)).astype(np.intc)
        ranks = np.frombuffer(self._ranks, np.float32)[numbers]
        self._numbers = array("i", numbers[ranks.argsort(kind="stable")].tobytes())

    def filter(self, query: str) -> None:
        """Starts a search, which `search` carries out."""
        self.query = query.strip()
        self._negated = self.query.startswith("!")
        self._wanted = self.query.removeprefix("!").strip().casefold()
        self._begin_search()
        self.sort(self.order)

    def _begin_search(self) -> None:
        total = self._board.total
        self._listed = bytearray(total + 1) if self._wanted else bytearray(b"\0" + b"\1" * total)
        self._searched = 0 if self._wanted else total

    @property
    def searched(self) -> float:
        return self._searched / self._board.total if self._board.total else 1.0

    def search(self, seconds: float) -> None:
        """Goes on for about so long. Answers are read from the disk, which takes too long to wait for."""
        deadline = time.perf_counter() + seconds
        while self._searched < self._board.total and time.perf_counter() < deadline:
            self._searched += 1
            self._refile(self._searched)

    def _grow(self, numbers: range) -> None:
        assert isinstance(self._listed, bytearray) and isinstance(self._ranks, array)
        self._listed.extend(bytes(len(numbers)))
        self._ranks.extend([0.0] * len(numbers))
        if self._searched == numbers[0] - 1:
            self._searched = numbers[-1]
        for number in numbers:
            self._refile(number)

    def _refile(self, number: int) -> None:
        if self._listed[number]:
            del self._numbers[self._find(self._ranks[number], number)]
        self._ranks[number] = self._board.ranks.columns[self.order][number]
        self._listed[number] = self._matches(number)
        if self._listed[number]:
            self._numbers.insert(self._find(self._ranks[number], number), number)

    def _matches(self, number: int) -> bool:
        if not self._wanted:
            return True
        if stages := _STAGES.get(self._wanted):
            return (self._board.stage_of[number] in stages) != self._negated
        return (self._wanted in self._board.words(number).casefold()) != self._negated

    def _find(self, rank: float, number: int) -> int:
        ranks = self._ranks
        return bisect_left(self._numbers, (rank, number), key=lambda each: (ranks[each], each))

    def _shown_at(self, place: int) -> int:
        return max(0, len(self) - 1 - place) if self.reversed else place


class ServeListing(Listing):
    """That of a server. Its rows are few and all in memory, so a search is over at once."""

    _board: ServeBoard
    _listed: Sparse[int]
    _ranks: Sparse[float]

    def __init__(self, board: ServeBoard):
        super().__init__(board)
        board.on_forget = self._forget

    @property
    def searched(self) -> float:
        return 1.0

    def search(self, seconds: float) -> None:
        pass

    def running_at(self) -> int:
        if self.order != "number":
            return super().running_at()
        unfinished = (number for number, job in self._board.rows.items() if not job.result)
        return self.index(next(unfinished, self._board.total))

    def _begin_search(self) -> None:
        self._listed = Sparse(0, {number: self._matches(number) for number in self._board.rows})

    def _file_all(self) -> None:
        listed = filter(self._listed.__getitem__, self._board.rows)
        self._numbers = array("i", sorted(listed, key=self._ranks.__getitem__))

    def _forget(self, number: int) -> None:
        if self._listed.pop(number, 0):
            del self._numbers[self._find(self._ranks[number], number)]
        self._ranks.pop(number, None)


def listing_for(board: Board) -> Listing:
    return ServeListing(board) if isinstance(board, ServeBoard) else Listing(board)
