"""Starting a job again when it loses a rank. It reads the job's events from standard error."""

import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from psbench import events, machine
from psbench.cluster.preemption import WARNINGS, handling
from psbench.errors import InputError, InterruptedRunError, Preempted

RANKS = "{ranks}"
_PLAIN_ERRORS = (1, 2, 126, 127)  # other exit codes are a launcher's for a rank that was killed
_LAST_WORDS_S = 10.0  # for a launcher to end its ranks itself
_LONGEST_REST_S = 30.0


@dataclass
class _Attempt:
    exit_code: int = 0
    heard: dict[str, str] = field(default_factory=dict)  # each kind of event, and its detail
    silent: bool = False

    @property
    def fault(self) -> str | None:
        """What a repetition would have in common, unless the cause came from outside."""
        if events.FAILED in self.heard:
            return re.sub(r"0x\w+|\d+", "", self.heard[events.FAILED])
        unexplained = not self.heard.keys() - {events.ALIVE} and self.exit_code in _PLAIN_ERRORS
        return f"exit code {self.exit_code}" if unexplained and not self.silent else None


class Supervisor:
    def __init__(
        self, command: Sequence[str], restarts: int, ranks: Sequence[int], silence_s: float
    ) -> None:
        """The first of `ranks` stands for {ranks}, and the next one if the job keeps failing."""
        if bool(ranks) != any(RANKS in word for word in command):
            raise InputError(
                f"--ranks and {RANKS} go together: psbench supervise --ranks 8,6 -- mpirun -n "
                f"{RANKS} python ..."
            )
        self._command, self._restarts, self._ranks = command, restarts, list(ranks)
        self._silence_s = silence_s
        self._launcher: subprocess.Popen[bytes] | None = None
        self._signal = 0
        self._inherited = machine.children(os.getpid())  # such as the tee of 2> >(tee log)

    def run(self) -> int:
        """The exit code for the whole job."""
        machine.adopt_orphans()
        numbers = (signal.SIGINT, signal.SIGHUP, *WARNINGS)
        ignored = [n for n in numbers if signal.getsignal(n) == signal.SIG_IGN]  # as under nohup
        with handling(self._pass_on, *(number for number in numbers if number not in ignored)):
            return self._run_to_the_end()

    def _run_to_the_end(self) -> int:
        fruitless = list[_Attempt]()  # since the job last got further, on these ranks
        for number in range(1, self._restarts + 2):
            attempt = self._attempt(number)
            if (exit_code := self._last_word(attempt)) is not None:
                return exit_code
            fruitless = [] if events.SAVED in attempt.heard else [*fruitless, attempt]
            twice = len(fruitless) > 1
            repeats = twice and attempt.fault is not None and attempt.fault == fruitless[-2].fault
            can_shrink = len(self._ranks) > 1
            if repeats and (events.FAILED in attempt.heard or not can_shrink):
                _say("the job failed twice in the same way, so it is not started again.")
                return attempt.exit_code
            if number > self._restarts:
                break
            if twice and can_shrink:
                self._ranks.pop(0)
                fruitless.clear()
            cause = f"ended with exit code {attempt.exit_code}"
            cause = f"gave no sign of life for {self._silence_s:g} s" if attempt.silent else cause
            on = f", on {self._ranks[0]} ranks" if self._ranks else ""
            _say(f"the job {cause}. Restart {number} of {self._restarts}{on}.")
            rested = time.monotonic() + min(len(fruitless) ** 2 / 4, _LONGEST_REST_S)
            while time.monotonic() < rested and not self._signal:
                time.sleep(0.05)
            if self._signal:
                return self._signals_code()
        _say(f"the job has failed after all {self._restarts} restarts. Raise --restarts for more.")
        return attempt.exit_code

    def _last_word(self, attempt: _Attempt) -> int | None:
        """The exit code, if the job is not to be started again."""
        if events.PREEMPTED in attempt.heard or attempt.exit_code == Preempted.exit_code:
            return Preempted.exit_code
        if attempt.exit_code == 0 or events.FINAL in attempt.heard:
            return attempt.exit_code
        if not self._signal:
            return None
        _say("a signal has ended the job, which made no last save.")
        return self._signals_code()

    def _signals_code(self) -> int:
        return Preempted.exit_code if self._signal in WARNINGS else InterruptedRunError.exit_code

    def _pass_on(self, number: int, frame: object) -> None:
        self._signal = number
        if self._launcher and number in WARNINGS:
            _warn(self._launcher)
        elif self._launcher:
            self._launcher.terminate()

    def _attempt(self, number: int) -> _Attempt:
        ranks = str(self._ranks[0]) if self._ranks else RANKS
        command = [word.replace(RANKS, ranks) for word in self._command]
        # Without the first, srun would leave the other ranks waiting for one that has died.
        more = {"SLURM_KILL_BAD_EXIT": "1"} | dict.fromkeys(events.ATTEMPT_VARIABLES, str(number))
        try:
            self._launcher = launcher = subprocess.Popen(
                command,
                env=os.environ | more,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(
                f"cannot start {command[0]}: {error.strerror}. Give the whole command after --."
            ) from error
        attempt = _Attempt()
        with launcher:
            try:
                self._listen(launcher, attempt)
            finally:
                _end_all(launcher, self._inherited)
        code = launcher.returncode
        attempt.exit_code = (128 - code if code < 0 else code) or int(attempt.silent)
        return attempt

    def _listen(self, launcher: subprocess.Popen[bytes], attempt: _Attempt) -> None:
        """Pass on all that is no event, until the launcher has ended or has long been silent."""
        assert launcher.stderr is not None
        quiet_s, pending = 0.0, b""  # counted and not timed: a scheduler may suspend us too
        while quiet_s < self._silence_s:
            ended = launcher.poll() is not None
            readable = select.select([launcher.stderr], [], [], 0 if ended else 0.1)[0]
            if readable and (chunk := os.read(launcher.stderr.fileno(), 1 << 16)):
                quiet_s, text = 0.0, pending + chunk
                for event, detail in events.LINE.findall(text):
                    attempt.heard[event.decode()] = detail.decode(errors="replace")
                text = events.LINE.sub(b"", text)
                cut = text.find(events.START, text.rfind(b"\n") + 1)  # an event that is not whole
                text, pending = (text, b"") if cut < 0 else (text[:cut], text[cut:])
                _log(text)
            elif ended:
                return
            else:
                time.sleep(0.1 if readable else 0)
                quiet_s += 0.1
        attempt.silent = True


def _warn(launcher: subprocess.Popen[bytes]) -> None:
    """Launchers forward SIGUSR1. On SIGTERM, some kill their ranks before those can save.

    Intel's mpirun and many job scripts are shells, so the signal goes to what they have started.
    """

    def receivers(process: int) -> list[int]:
        if machine.handles_signal(process, signal.SIGUSR1):
            return [process]
        return [found for child in machine.children(process) for found in receivers(child)]

    if launcher.poll() is None:
        for process in receivers(launcher.pid) or [launcher.pid]:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGUSR1)


def _end_all(launcher: subprocess.Popen[bytes], spared: Collection[int]) -> None:
    """A rank that outlived its job would hold on to its memory, and to the checkpoint's folder."""
    launcher.terminate()
    with suppress(subprocess.TimeoutExpired):
        launcher.wait(_LAST_WORDS_S)
    launcher.kill()
    launcher.wait()

    def is_of_the_job(child: int) -> bool:
        """The job has left our session, and what is left in that belongs to whoever started us."""
        return child not in spared and os.getsid(child) != os.getsid(0)

    while orphans := list(filter(is_of_the_job, machine.children(os.getpid()))):
        for orphan in orphans:
            os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)


def _say(message: str) -> None:
    _log(f"psbench supervise: {message}\n".encode())


def _log(text: bytes) -> None:
    """A job outlives its log, whose disk may be full, or whose reader may have had our signal."""
    with suppress(OSError):
        while text:
            text = text[os.write(2, text) :]
