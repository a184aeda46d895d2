"""The units of the nightly job."""

import math
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import BadInput
from tuner.launchers.process import capture
from tuner.services.install import File, Installation, is_ours
from tuner.services.pause import Pause
from tuner.services.systemctl import Service
from tuner.services.units import arguments, command_line, literal, unit_file

MAX_IDLE_PERIODS = 30
"""How many times --idle the job waits for a quiet spell before it skips the night."""
_INHERITED = (
    *("User", "Group", "SupplementaryGroups", "LimitMEMLOCK", "MemoryMax", "Nice"),
    *("CPUAffinity", "AllowedCPUs", "CPUQuota", "NUMAPolicy", "NUMAMask"),
)
"""The service's settings that decide what its trials may use."""
_OVERRUN_S = 900
_A_STOP_IS_NO_FAILURE = ("SuccessExitStatus", "SIGTERM SIGINT 130")
"""How a step ends if it is stopped while Python is starting, or while tune is.

Python ends itself with SIGINT if the interrupt came inside an `exec`, as in many an import, even
though tune has caught it.
"""


@dataclass(frozen=True)
class Schedule:
    """When the nightly job starts, how long the service must be idle, and how long to tune."""

    at: str
    idle_s: float
    time_s: float


@dataclass(frozen=True)
class NightlyJob:
    """The units and marker files that retune one service on a schedule."""

    installation: Installation

    @property
    def job(self) -> Service:
        return self.installation.service.sibling("-retune.service")

    @property
    def timer(self) -> Service:
        return self.installation.service.sibling("-retune.timer")

    @property
    def recovery(self) -> Service:
        """The unit that starts the service after a reboot in the middle of the job."""
        return self.installation.service.sibling("-retune-recover.service")

    @property
    def pause(self) -> Pause:
        service = self.installation.service
        return Pause(service, service.sibling("-retune-pause.service"))

    def is_ending(self) -> bool:
        """Return True if the job has been stopped or has timed out, or the machine is going down.

        systemd goes on to a job's next step even then, if it was told to ignore a failure.
        """
        return self.job.state().active == "deactivating" or self.job.is_shutting_down()

    @property
    def paths(self) -> list[Path]:
        return [self.installation.folder / u.name for u in (self.job, self.timer, self.recovery)]

    @property
    def paused(self) -> Path:
        """The file that exists while the job has the service stopped. It lists the dependents."""
        return self.installation.drop_in.with_name("tune-paused")

    @property
    def due(self) -> Path:
        """The file that exists while a retune is due. It holds a token, and whether to force."""
        return self.installation.drop_in.with_name("tune-due")

    def files(
        self, run: Path, schedule: Schedule, settings: dict[str, list[str]], load_s: float
    ) -> dict[Path, File]:
        """Return the job's three unit files, given the service's own `settings`."""
        service, name = self.installation.service, literal(self.installation.service.name)
        as_root = "" if service.user else "+"

        def step(verb: str, *more: str) -> str:
            folder = str(self.installation.folder)
            unit = ["--unit", service.name, *service.scope, "--unit-dir", folder]
            return command_line([*tune_command(service), "nightly", verb, str(run), *unit, *more])

        longest_s = MAX_IDLE_PERIODS * schedule.idle_s + 2 * (schedule.time_s + load_s) + _OVERRUN_S
        steps = [
            ("Type", "oneshot"),
            *(
                (key, service.resolved(value))
                for key in _INHERITED
                for value in settings.get(key, [])
            ),
            ("ExecStart", as_root + step("pause", "--idle", f"{schedule.idle_s:g}s")),
            ("ExecStart", "-" + step("retune", "--time", f"{math.ceil(schedule.time_s)}s")),
            ("ExecStart", as_root + step("finish")),
            ("ExecStopPost", as_root + self._recovery_command()),
            ("OOMPolicy", "continue"),  # A trial that the kernel kills is only a failed trial.
            ("TimeoutStartSec", str(math.ceil(longest_s))),
            _A_STOP_IS_NO_FAILURE,
        ]
        job = unit_file(
            f"Start it after an upgrade, or leave that to {self.timer.name}.",
            Unit=[("Description", f"Retune {name}")],
            Service=steps,
        )
        timer = unit_file(
            "Disable it to end the nightly retuning.",
            Unit=[("Description", f"Retune {name} on a schedule")],
            Timer=[("OnCalendar", literal(schedule.at))],
            Install=[("WantedBy", "timers.target")],
        )
        recovery = unit_file(
            "For a reboot in the middle of the job.",
            Unit=[("Description", f"Start {name} if retuning left it stopped")],
            Service=[("Type", "oneshot"), ("ExecStart", self._recovery_command())],
            Install=[("WantedBy", "default.target" if service.user else "multi-user.target")],
        )
        return dict(zip(self.paths, map(File, (job, timer, recovery)), strict=True))

    def idle_s_of_another_run(self, run: Path) -> float | None:
        """Return the installed job's --idle if it retunes another run than this, or else None."""
        path = self.installation.folder / self.job.name
        text = path.read_text(encoding="utf-8") if is_ours(path) else ""
        step = re.search(r"(?m) nightly pause (.*) --unit .* --idle ([\d.e+-]+)s$", text)
        return float(step[2]) if step and step[1] != arguments([str(run)]) else None

    def updates(self) -> dict[Path, File | None]:
        """Return the installed units that an older tune wrote, with its recovery replaced.

        The rest of each is left as it is, with its schedule and whatever its owner has added.
        """
        setting, files = "=".join(_A_STOP_IS_NO_FAILURE), dict[Path, File | None]()
        for path in filter(is_ours, self.paths):
            old = path.read_text(encoding="utf-8")
            text = re.sub(r'(?m)/bin/sh -c "rm -f .*$', lambda _: self._recovery_command(), old)
            if setting not in text:
                text = text.replace("\nOOMPolicy=", f"\n{setting}\nOOMPolicy=")
            if text != old:
                files[path] = File(text)
        return files

    def _recovery_command(self) -> str:
        """Return a shell command that starts the service if the job left it stopped.

        The command does not use tune, which may be the very thing that is broken. In a shutdown it
        leaves the marker for the next boot.
        """
        service = self.installation.service
        control = shlex.join(service.argv())
        script = (
            f'rm -f "$3"; test -e "$2" && test "$({control} is-system-running)" != stopping '
            f"|| exit 0; {control} daemon-reload; "
            f'{control} reset-failed -- "$1" $(cat "$2") 2>/dev/null; '
            f'{control} start --no-block "$1" || exit; '
            f'{control} start --no-block -- "$1" $(cat "$2"); rm "$2"'
        )
        return command_line(
            ["/bin/sh", "-c", script, "sh", service.name, *map(str, (self.paused, self.due))]
        )


def tune_command(service: Service) -> list[str]:
    """Return the command with which a unit runs tune.

    A privileged step is given the service user's HOME, so -I keeps that user's packages out.
    """
    return [sys.executable, "-P" if service.user else "-I", "-m", "tuner"]


def check_calendar(at: str) -> None:
    """Raise BadInput if systemd-analyze is installed and rejects `at` as an OnCalendar time."""
    if shutil.which("systemd-analyze"):
        exit_code, _ = capture(["systemd-analyze", "calendar", "--", at], os.environ, 30)
        if exit_code:
            raise BadInput(f"--at {at!r} is not a time to systemd.", "Write 03:00, or 'Sun 04:30'.")
