"""Keeping a busy job in touch with the rest of its run."""

from rollyard.core.errors import RollyardError
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.records.heartbeats import Progress, write_heartbeat
from rollyard.tasks.runs.run import Run

_SECONDS_TO_LEAVE = 12


class HeartbeatSender:
    """`look` is called from a thread of its own, and so has a `Run` of its own."""

    def __init__(self, run: Run, attempt: str, watchdog: Watchdog, is_on_a_pool: bool) -> None:
        self._watchdog = watchdog
        self._run = run
        self._is_on_a_pool = is_on_a_pool
        self._attempt = attempt
        self._progress: dict[str, Progress] = {}
        self.ending: RollyardError | None = None
        """Why the job has to stop, once the log says so."""

    def note(self, progress: Progress) -> None:
        self._progress[progress.activity] = progress

    def look(self) -> None:
        run = self._run
        state = run.refresh()
        try:
            run.require_going_on(self._attempt)
        except RollyardError as error:
            if self._is_on_a_pool:  # nobody could stop a stuck pod
                self._watchdog.hurry(_SECONDS_TO_LEAVE)
            self.ending = error
        if state.jobs or state.owner:  # otherwise nobody listens
            write_heartbeat(run.folder, self._attempt, list(self._progress.values()))
