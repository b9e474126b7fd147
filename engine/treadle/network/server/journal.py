"""A server's results file. Its lines are those of a run, so the same report can be made from them."""

import secrets
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from treadle.events import Result
from treadle.runs.errors import OutputFileError
from treadle.runs.results import Place, Record, ResultsFile

_SETTINGS = {"serve": True}


class Journal:
    """A file that an earlier server wrote is added to, as a new sitting."""

    def __init__(self, file: ResultsFile):
        self.file = file
        self._place = Place(id=secrets.token_hex(8), settings=_SETTINGS)
        for record in file:
            if (earlier := record.run).settings != _SETTINGS:
                raise OutputFileError(
                    f"{file.name} holds a run's results. Choose another file with -o, or pass --overwrite"
                )
            self._place = replace(self._place, id=earlier.id, sitting=earlier.sitting + 1)

    @property
    def run_id(self) -> str:
        return self._place.id

    def write(self, finished: Sequence[tuple[int, Result, bool]]) -> None:
        """Takes each job with its result, and whether it was ever paused."""
        self.file.append(
            [
                Record(**asdict(result), run=replace(self._place, position=job, paused=paused))
                for job, result, paused in finished
            ]
        )
