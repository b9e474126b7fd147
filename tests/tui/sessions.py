from runs.scripted import ENGINE, scripted_run
from treadle_tui.session import Session


class SteppedSession(Session):
    """Its run has no thread, so a test sees the effect of each event at the next update."""

    def update(self):
        self.run.advance()  # sends commands
        self.run.advance()  # takes in what the source answers
        return super().update()


def scripted_session(jobs=3, **settings):
    source, run = scripted_run(jobs, **settings)
    return source, SteppedSession(run, ENGINE.model)
