"""A server's results file. Its lines are those of a run, so the same report can be made from them."""

import secrets
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from treadle.events import Result
from treadle.options import Options
from treadle.runs.errors import OutputFileError
from treadle.runs.results import Place, Record, ResultsFile
from treadle.runs.resume import engine_settings


class Journal:
    """A file that an earlier server wrote is added to, as a new sitting."""

    def __init__(self, file: ResultsFile, options: Options):
        self.file = file
        self._place = Place(id=secrets.token_hex(8), settings={"serve": True} | engine_settings(options))
        self._positions = 0  # that earlier sittings took
        for record in file:
            if not (earlier := record.run).settings.get("serve"):
                raise OutputFileError(
                    f"{file.name} holds a run's results. Choose another file with -o, or pass --overwrite"
                )
            self._place = replace(self._place, id=earlier.id, sitting=earlier.sitting + 1)
            self._positions = max(self._positions, earlier.position)

    @property
    def run_id(self) -> str:
        return self._place.id

    def write(self, finished: Sequence[tuple[int, Result, bool]]) -> None:
        """Takes each job with its result, and whether it was ever paused."""
        self.file.append(
            [
                Record(
                    **asdict(result), run=replace(self._place, position=self._positions + job, paused=paused)
                )
                for job, result, paused in finished
            ]
        )
