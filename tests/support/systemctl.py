"""A systemctl and a systemd-run that really run a unit's commands, for a machine without systemd.

They keep their units and their state in the folder that FAKE_SYSTEMD names, and share no code with
tune's own reader of units. tests/server/services/test_contract.py holds them to real systemd.
They never restart a service by themselves, and know nothing of ordering.
"""

import contextlib
import fcntl
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

REVERSE = {"RequiredBy": "Requires", "RequisiteOf": "Requisite", "BoundBy": "BindsTo"}
REVERSE |= {"ConsistsOf": "PartOf", "UpheldBy": "Upholds", "ConflictedBy": "Conflicts"}
PLAIN = ("After", "Type", "StopWhenUnneeded", "RefuseManualStop", "RefuseManualStart")
STOP_S = 2


def words_of(line):
    tokens = re.findall(r'(?:"(?:\\.|[^"\\])*"|[^\s"])+', line)
    plain = (re.sub(r'(\\.)|"', lambda m: m[1] or "", token) for token in tokens)

    def unescaped(match):
        return chr(int(match[1], 16)) if match[1] else match[2]

    return [re.sub(r"\\x(..)|\\(.)", unescaped, word).replace("%%", "%") for word in plain]


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def now():
    return time.monotonic_ns() // 1000


def wait_while(condition):
    while condition():
        time.sleep(0.01)


def detach(work):
    """Do the work in a process that outlives this one and is not its child."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            os.closerange(3, 256)
            work()
    finally:
        os._exit(0)


class Unit:
    def __init__(self, home, scope, name):
        self.home, self.scope, self.name = home, scope, name
        self.path = home / scope / name
        self.transient = home / "state" / f"{scope}-transient-{name}"
        self._state = home / "state" / f"{scope}-{name}.json"
        self._loaded = home / "state" / f"{scope}-loaded.json"

    @property
    def files(self):
        drop_ins = sorted(Path(f"{self.path}.d").glob("*.conf"))
        return [self.path, *drop_ins] if self.path.exists() else []

    @property
    def text(self):
        with contextlib.suppress(FileNotFoundError):
            return self.transient.read_text()
        return "\n".join(f"# {path}\n{path.read_text()}" for path in self.files)

    @property
    def settings(self):
        """As of the last daemon-reload, or as on disk for a unit that was not there then."""
        loaded = json.loads(self._loaded.read_text()) if self._loaded.exists() else {}
        settings = {}
        for line in loaded.get(self.name, self.text).replace("\\\n", " ").split("\n"):
            key, assigns, value = line.partition("=")
            if assigns and not line.startswith("#"):
                settings[key] = [*settings.get(key, []), value] if value else []
        return settings

    @property
    def state(self):
        return json.loads(self._state.read_text()) if self._state.exists() else {}

    def note(self, **changes):
        with self._locked("note"):
            partial = self._state.with_suffix(".partial")
            partial.write_text(json.dumps(self.state | changes))
            partial.replace(self._state)

    @property
    def is_up(self):
        """Whether the process that runs the unit's commands is alive."""
        return is_alive(self.state.get("supervisor"))

    def show(self):
        is_up, state, settings = self.is_up, self.state, self.settings
        result, is_oneshot = state.get("result"), settings.get("Type") == ["oneshot"]
        active, sub = "inactive", "dead"
        if is_up and state["left"]:
            active, sub = "deactivating", "stop"
        elif is_up:
            active, sub = ("activating", "start") if is_oneshot else ("active", "running")
        elif result and settings.get("Restart") and not state["was_stopped"]:
            active, sub = "activating", "auto-restart"
        elif result:
            active, sub = "failed", "failed"
        times = {"ExecMainStart": "started", "ActiveEnter": "started", "ExecMainExit": "exited"}
        times |= {"ActiveExit": "left"}
        return {
            "Id": self.name,
            "LoadState": "loaded" if self.text else "not-found",
            "ActiveState": active,
            "SubState": sub,
            "Result": result or "success",
            "MainPID": state["pid"] if is_alive(state.get("pid")) else 0,
            "ExecMainStatus": abs(state.get("status") or 0),
            **{f"{name}TimestampMonotonic": state.get(key, 0) for name, key in times.items()},
            **{key: " ".join(settings.get(key, [])) for key in PLAIN},
            **{key: " ".join(unit.name for unit in self.named_by(key)) for key in REVERSE},
        }

    def others(self):
        paths = [*self.path.parent.glob("*.service"), *self._state.parent.iterdir()]
        names = (path.name.removeprefix(f"{self.scope}-transient-") for path in paths)
        return [Unit(self.home, self.scope, name) for name in names if name.endswith(".service")]

    def named_in(self, *keys):
        names = (
            name for key in keys for line in self.settings.get(key, []) for name in line.split()
        )
        return [Unit(self.home, self.scope, name) for name in names]

    def named_by(self, *properties):
        keys = [REVERSE[name] for name in properties]
        return [u for u in self.others() if self.name in (each.name for each in u.named_in(*keys))]

    def start(self):
        if not self.text:
            sys.exit(f"Unit {self.name} not found.")
        if self.name.endswith(".timer"):
            self.note(waiting=True)
            return
        for unit in (*self.named_in("Conflicts"), *self.named_by("ConflictedBy")):
            unit.stop()
        if self.is_up:
            return
        for unit in self.named_in("Wants", "Requires", "BindsTo"):
            with contextlib.suppress(SystemExit):
                unit.start()
        with self._locked("start"):
            if not self.is_up:
                starts = self.state.get("starts", 0)
                detach(self._supervise)
                wait_while(lambda: self.state.get("starts", 0) == starts)
        if self.settings.get("Type") == ["oneshot"]:
            wait_while(lambda: self.is_up)
            sys.exit(f"Job for {self.name} failed." if self.state["result"] else 0)

    def stop(self):
        """Return the units that stopped, this one first."""
        dependents = self.named_by("RequiredBy", "RequisiteOf", "BoundBy", "ConsistsOf")
        was_up, state = self.is_up, self.state
        if was_up and not state["left"]:
            self.note(left=now(), was_stopped=True)
        elif not was_up and self.show()["SubState"] == "auto-restart":
            self.note(result=None)
        stopped = [each for unit in dependents if unit.is_up for each in unit.stop()]
        if was_up and not state["left"]:
            for line in self.settings.get("ExecStop", []):
                self._spawn(line, MAINPID=str(state["pid"])).wait()
            self.kill(signal.SIGTERM)
            deadline = time.monotonic() + STOP_S * (10 if "Type" in self.settings else 1)
            wait_while(lambda: self.is_up and time.monotonic() < deadline)
            self.kill(signal.SIGKILL)
        wait_while(lambda: self.is_up)
        self.note(pid=0, waiting=False)
        return [self, *stopped] if was_up else stopped

    def kill(self, number):
        if pid := self.state.get("pid"):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, number)

    def _supervise(self):
        """Run the unit's commands. As under systemd, a stop does not cancel a oneshot's next."""
        settings, starts = self.settings, self.state.get("starts", 0) + 1
        self.note(supervisor=os.getpid(), result=None, left=0, was_stopped=False, status=None)
        listed = " ".join(settings.get("SuccessExitStatus", [])).split()
        listed += [] if settings.get("Type") == ["oneshot"] else ["SIGTERM"]
        clean = {0, *(int(word) if word.isdigit() else -signal.Signals[word] for word in listed)}
        try:
            for line in settings["ExecStart"]:
                process = self._spawn(line)
                self.note(pid=process.pid, started=now(), starts=starts)
                self.note(status=process.wait(), exited=now(), pid=0)
                if process.returncode not in clean and not line.startswith("-"):
                    failure = "signal" if process.returncode < 0 else "exit-code"
                    self.note(result=self.state["result"] or failure)
                    break
        except OSError:
            self.note(result="resources", starts=starts)
        self.note(left=self.state["left"] or now())
        for line in self.settings.get("ExecStopPost", []):
            self._spawn(line).wait()
        for unit in self.named_by("BoundBy"):
            unit.stop()
        self.transient.unlink(missing_ok=True)

    def _spawn(self, line, **variables):
        settings, env = self.settings, os.environ | variables
        for assignments in settings.get("Environment", []):
            env |= dict(word.split("=", 1) for word in words_of(assignments))
        for path in settings.get("EnvironmentFile", []):
            text = Path(path).read_text()
            for name, quoted, bare in re.findall(r'(?m)^(\w+)=(?:"((?:\\.|[^"\\])*)"|(.*))', text):
                env[name] = bare or re.sub(r"\\(.)", r"\1", quoted)
        for name in settings.get("UnsetEnvironment", []):
            env.pop(name, None)
        argv = []
        for word in words_of(line.lstrip("+-")):
            filled = re.sub(r"\$\$|\$\{(\w+)\}", lambda m: env.get(m[1], "") if m[1] else "$", word)
            argv += shlex.split(env.get(word[1:], "")) if re.fullmatch(r"\$\w+", word) else [filled]
        with (self.home / f"{self.name}.journal").open("a") as journal:
            streams = {"stdin": subprocess.DEVNULL, "stdout": journal, "stderr": journal}
            user = None if line.startswith("+") else settings.get("User", [None])[-1]
            return subprocess.Popen(
                argv, env=env, cwd="/", user=user, start_new_session=True, **streams
            )

    @contextlib.contextmanager
    def _locked(self, purpose):
        with self._state.with_suffix(f".{purpose}").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def fail_if_told_to(home, call):
    """A fault is a call, and how many like it are let through first. It strikes once."""
    faults = json.loads((home / "faults.json").read_text())
    if call in faults:
        faults[call] -= 1
        (home / "faults.json").write_text(json.dumps(faults))
        if faults[call] == -1:
            sys.exit(f"Failed to {call}: {faults.get('saying', 'injected')}.")


def control(home, scope, verb, names, options):
    units = [Unit(home, scope, name) for name in names]
    if verb == "daemon-reload":
        loaded = {p.name: Unit(home, scope, p.name).text for p in (home / scope).glob("*.service")}
        (partial := home / "state" / f"{os.getpid()}.partial").write_text(json.dumps(loaded))
        partial.replace(home / "state" / f"{scope}-loaded.json")
    elif verb == "is-system-running":
        print("stopping" if (home / "shutting-down").exists() else "running")
    elif verb == "show":
        wanted, form = options["--property"].split(","), "{1}" if "--value" in options else "{}={}"
        blocks = [unit.show() for unit in units] or [{"UnitPath": home / scope}]
        lines = ([form.format(k, v) for k, v in block.items() if k in wanted] for block in blocks)
        print("\n\n".join(map("\n".join, lines)))
    else:
        for unit in units:
            act(unit, verb, options)


def act(unit, verb, options):
    if verb == "cat":
        print(unit.text or sys.exit(f"No files found for {unit.name}."))
    elif verb in ("enable", "disable"):
        unit.note(enabled=verb == "enable")
    elif verb == "kill":
        unit.kill(signal.Signals[options.get("--signal", "SIGTERM")])
    elif verb == "stop":
        unit.stop()
    elif verb == "restart":
        stopped = unit.stop()
        for each in (unit, *stopped):
            each.start()
    elif verb == "start" and "--no-block" in options and unit.text:
        detach(unit.start)
    elif verb == "start":
        unit.start()


def run_transient(home, scope, options, argv):
    unit = Unit(home, scope, next(o[7:] for o in options if o.startswith("--unit=")))
    lines = [option[11:] for option in options if option.startswith("--property=")]
    lines.append(f"ExecStart={' '.join(map(json.dumps, argv))}")
    unit.transient.write_text("\n".join(lines).replace("%", "%%"))
    unit.start()


def main():
    home, scope = Path(os.environ["FAKE_SYSTEMD"]), "user" if "--user" in sys.argv else "system"
    if Path(sys.argv[0]).name == "systemd-run":
        fail_if_told_to(home, "run")
        dashes = sys.argv.index("--")
        run_transient(home, scope, sys.argv[1:dashes], sys.argv[dashes + 1 :])
        return
    verb, *names = (word for word in sys.argv[1:] if not word.startswith("-"))
    fail_if_told_to(home, " ".join([verb, *names]))
    options = dict(word.partition("=")[::2] for word in sys.argv[1:] if word.startswith("-"))
    control(home, scope, verb, names, options)
