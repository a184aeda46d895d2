"""Queries and controls systemd services through systemctl."""

import contextlib
import os
import re
import shlex
import shutil
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.errors import BadInput, TuneError
from tuner.launchers.process import capture
from tuner.launches.unit import unit_files
from tuner.progress import Listener
from tuner.services.state import PROPERTIES, Condition, State

POLL_S = 0.1
_TIMEOUT_S = 600  # A unit's own timeouts should end a start or a stop long before this.
_STOP_WITH_IT = ("RequiredBy", "RequisiteOf", "BoundBy", "ConsistsOf", "PropagatesStopTo")


@dataclass(frozen=True)
class Service:
    """A systemd unit, of the system's manager or of the user's."""

    name: str
    user: bool = False

    @property
    def scope(self) -> list[str]:
        """The systemctl arguments that select this unit's manager."""
        return ["--user"] if self.user else []

    @property
    def journal(self) -> str:
        """The command that shows this unit's log."""
        return " ".join(["journalctl", *self.scope, "-u", self.name])

    def resolved(self, setting: str) -> str:
        """Return a template's setting with %i and %I replaced by this instance's name."""
        return re.sub(
            "%[iI]", lambda _: self.name.removesuffix(".service").partition("@")[2], setting
        )

    def sibling(self, suffix: str) -> "Service":
        """Return the unit that has this one's name with `suffix` in place of .service.

        An @ becomes a hyphen, or the name would be taken for an instance of a template.
        """
        return replace(self, name=self.name.removesuffix(".service").replace("@", "-") + suffix)

    def argv(self, *words: str) -> list[str]:
        """Return a systemctl command for this unit's manager."""
        return ["systemctl", *self.scope, *words]

    def show(self, *properties: str) -> dict[str, str]:
        """Return the unit's properties. One that this systemd lacks is empty."""
        return self._show([self.name], properties)[0]

    def state(self) -> State:
        return State.of(self.show(*PROPERTIES))

    def settled_state(self) -> State:
        """Return the state once the service has gone down, if it is on its way there.

        Until then, a stop looks like a restart or a crash.
        """
        while (state := self.state()).active == "deactivating":
            time.sleep(POLL_S)
        return state

    def is_on_demand(self) -> bool:
        """Return True if systemd stops the service whenever no other unit needs it."""
        return self.show("StopWhenUnneeded")["StopWhenUnneeded"] == "yes"

    def starts_after(self) -> list[str]:
        return sorted(_names(self.show("After")["After"]))

    def running_dependents(self) -> list[str]:
        """Return the running units that stop with this one, however indirectly."""
        found, nearest = [self.name], [self.name]
        while nearest:
            lists = (text for unit in self._show(nearest, _STOP_WITH_IT) for text in unit.values())
            named = {name for text in lists for name in _names(text)}
            nearest = self.running_among(sorted(named.difference(found)))
            found += nearest
        return found[1:]

    def running_among(self, names: Sequence[str]) -> list[str]:
        """Return those of this manager's units that are running, or waiting to be restarted."""
        states = map(State.of, self._show(names, PROPERTIES) if names else [])
        return [
            name
            for name, state in zip(names, states, strict=True)
            if state.condition is Condition.RUNNING or state.active == "activating"
        ]

    def start_dependents(self, names: Sequence[str], listener: Listener) -> None:
        """Queue the start of each unit, and warn if systemd refuses any."""
        if not names:
            return
        self._reset_failed(names)
        try:
            self._run(self.argv("start", "--no-block", "--", *names))
        except TuneError as error:
            listener.warn(f"Not all that ran with {self.name} could be started. {error.cause}")

    def files(self) -> list[tuple[str, str]]:
        """Return the path and text of the unit and each drop-in, in the order that they apply."""
        return unit_files(self._run(self.argv("cat", self.name)))

    def do(self, verb: str, *options: str) -> None:
        """Run `systemctl VERB` on this unit."""
        self._run(self.argv(verb, *options, self.name))

    def start(self, verb: str = "start") -> None:
        """Start or restart the service, and wait until systemd has done so.

        The service does not wait for a script that is ordered before it and is still running. Such
        a script, as for an upgrade, may itself be waiting for tune.
        """
        self._reset_failed([self.name])
        services = [name for name in self.starts_after() if name.endswith(".service")]
        earlier = self._show(services, ("Type", "ActiveState")) if services else []
        if {"Type": "oneshot", "ActiveState": "activating"} in earlier:
            self.do(verb, "--job-mode=ignore-dependencies")
        else:
            self.do(verb)

    def run_transient(self, settings: Iterable[str], argv: Sequence[str]) -> None:
        """Start this unit, which has no file, with these settings and this command."""
        options = [f"--unit={self.name}", *(f"--property={setting}" for setting in settings)]
        words = [word.replace("$", "$$") for word in argv]
        self._run(["systemd-run", *self.scope, "--quiet", "--collect", *options, "--", *words])

    def reload_files(self) -> None:
        self._run(self.argv("daemon-reload"))

    def unit_folders(self) -> list[Path]:
        """Return the folders in which this unit's manager looks for units."""
        return [Path(name) for name in shlex.split(self._show([], ["UnitPath"])[0]["UnitPath"])]

    def is_shutting_down(self) -> bool:
        """Return True if this unit's manager is stopping everything, and so will start nothing."""
        _, text = capture(self.argv("is-system-running"), os.environ, _TIMEOUT_S)
        return text.strip() == "stopping"

    def _reset_failed(self, names: Sequence[str]) -> None:
        """Clear the units' start limits. After a crash loop, systemd refuses for a while."""
        with contextlib.suppress(TuneError):  # A unit that is not loaded has none.
            self._run(self.argv("reset-failed", "--", *names))

    def _show(self, names: Sequence[str], properties: Sequence[str]) -> list[dict[str, str]]:
        """Return the properties of each unit, or of the manager if no unit is named."""
        text = self._run(self.argv("show", f"--property=Id,{','.join(properties)}", "--", *names))
        blocks = (
            dict(line.partition("=")[::2] for line in block.splitlines())
            for block in text.split("\n\n")
        )
        return [{name: block.get(name, "") for name in properties} for block in blocks]

    def _run(self, argv: Sequence[str]) -> str:
        """Run one of systemd's programs and return its output. Raise TuneError if it fails."""
        exit_code, text = capture(argv, os.environ, _TIMEOUT_S)
        if exit_code == 0:
            return text
        command = " ".join(w for w in argv if w != "--" and not w.startswith("--property"))[:120]
        message = " ".join(text.split())[:300].rstrip(".") or "it did not finish"
        if re.search("access denied|authentication|permission denied", message, re.IGNORECASE):
            raise BadInput(f"{command} is not allowed: {message}.", "Run this as root.")
        raise TuneError(f"{command} failed: {message}.", f"See {self.journal}.")


def _names(listed: str) -> list[str]:
    """Return the units in a property's value, which quotes a name that has a backslash."""
    return shlex.split(listed) if '"' in listed else listed.split()


def find_service(name: str, *, user: bool = False) -> Service:
    """Return the system's service of this name, or else the user's.

    A name that neither manager knows is taken as the system's. With `user`, it is the user's.
    """
    full_name = name if name.endswith(".service") else f"{name}.service"
    if not re.fullmatch(r"\w[\w:.-]{0,200}(@[\w:.\\-]+)?\.service", full_name, re.ASCII):
        raise BadInput(f"{name!r} is not the name of a service.", "Give one such as llama.service.")
    remedy = "Without systemd, start the server from tune export --format shell."
    if not shutil.which("systemctl"):
        raise BadInput("There is no systemctl on this machine.", remedy)
    service, users = Service(full_name, user), Service(full_name, user=True)
    try:
        if service.state().exists or user:
            return service
    except TuneError as error:
        raise BadInput(f"systemd cannot be reached. {error.cause}", remedy) from error
    with contextlib.suppress(TuneError):  # Root, for one, often has no manager of its own.
        return users if users.state().exists else service
    return service


def existing_service(name: str, *, user: bool = False) -> Service:
    """Return the service as `find_service` does, but raise BadInput if it does not exist."""
    if not (service := find_service(name, user=user)).state().exists:
        raise BadInput(f"There is no systemd unit {service.name}.", "Check its name.")
    return service
