"""A systemctl that really starts and stops a unit's commands, for a machine without systemd.

It is run as a program, and keeps its units and their state in the folder that FAKE_SYSTEMD names.
It shares no code with tune's own reader of units.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path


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


class Unit:
    def __init__(self, home, scope, name):
        self.home, self.name = home, name
        self.path = home / scope / name
        self._state = home / "state" / f"{scope}-{name}.json"
        self._loaded = home / "state" / f"{scope}-loaded.json"

    @property
    def files(self):
        drop_ins = sorted(Path(f"{self.path}.d").glob("*.conf"))
        return [self.path, *drop_ins] if self.path.exists() else []

    @property
    def text(self):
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
        partial = self._state.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps(self.state | changes))
        partial.replace(self._state)

    def show(self):
        state, pid = self.state, self.state.get("pid", 0)
        active, sub = "inactive", "dead"
        if state.get("working") and is_alive(state["working"]):
            active, sub = "activating", "start"
        elif pid and is_alive(pid):
            active, sub = "active", "running"
        elif pid and self.settings.get("Restart"):
            active, sub = "activating", "auto-restart"
        elif pid or state.get("result"):
            active, sub = "failed", "failed"
        return {
            "LoadState": "loaded" if self.files else "not-found",
            "ActiveState": active,
            "SubState": sub,
            "Result": state.get("result") or ("exit-code" if active == "failed" else "success"),
            "MainPID": pid if active == "active" else 0,
            "RequiredBy": " ".join(unit.name for unit in self.dependents),
        }

    @property
    def dependents(self):
        others = (
            Unit(self.home, self.path.parent.name, p.name)
            for p in self.path.parent.glob("*.service")
        )
        return [unit for unit in others if self.name in unit.settings.get("Requires", [])]

    def start(self):
        if not self.files:
            sys.exit(f"Unit {self.name} not found.")
        if self.name.endswith(".timer"):
            self.note(waiting=True)
        elif self.settings.get("Type") == ["oneshot"]:
            self._run_steps()
        elif not is_alive(self.state.get("pid")):
            process = self._spawn(self.settings["ExecStart"][-1])
            self.note(pid=process.pid, starts=self.state.get("starts", 0) + 1, result=None)

    def stop(self):
        if is_alive(pid := self.state.get("pid")):
            os.killpg(pid, signal.SIGKILL)
            while is_alive(pid):
                time.sleep(0.01)
        self.note(pid=0, waiting=False)

    def _run_steps(self):
        self.note(working=os.getpid())
        result = None
        for line in self.settings["ExecStart"]:
            step = self._spawn(line)
            self.note(step=step.pid)
            while step.poll() is None and not (self.home / "time-is-up").exists():
                time.sleep(0.02)
            if step.poll() is None:
                os.killpg(step.pid, signal.SIGTERM)
                result = "timeout"
            elif step.returncode and not line.startswith("-"):
                result = "exit-code"
            step.wait()
            if result:
                break
        for line in self.settings.get("ExecStopPost", []):
            self._spawn(line).wait()
        self.note(working=0, result=result, status=step.returncode)
        sys.exit(f"Job for {self.name} failed." if result else 0)

    def _spawn(self, line):
        settings, env = self.settings, dict(os.environ)
        for assignments in settings.get("Environment", []):
            env |= dict(word.split("=", 1) for word in words_of(assignments))
        for path in settings.get("EnvironmentFile", []):
            env |= dict(entry.split("=", 1) for entry in Path(path).read_text().splitlines())
        for name in settings.get("UnsetEnvironment", []):
            env.pop(name, None)
        argv = [
            re.sub(r"\$\$|\$\{(\w+)\}", lambda m: env.get(m[1], "") if m[1] else "$", word)
            for word in words_of(line.lstrip("+-"))
        ]
        with (self.home / f"{self.name}.journal").open("a") as journal:
            streams = {"stdin": subprocess.DEVNULL, "stdout": journal, "stderr": journal}
            user = None if line.startswith("+") else settings.get("User", [None])[-1]
            return subprocess.Popen(
                argv, env=env, cwd="/", user=user, start_new_session=True, **streams
            )


def fail_if_told_to(home, call):
    """A fault is a call, and how many like it are let through first. It strikes once."""
    faults = json.loads((home / "faults.json").read_text())
    if call in faults:
        faults[call] -= 1
        (home / "faults.json").write_text(json.dumps(faults))
        if faults[call] == -1:
            sys.exit(f"Failed to {call}: injected.")


def main():
    home, scope = Path(os.environ["FAKE_SYSTEMD"]), "user" if "--user" in sys.argv else "system"
    verb, *names = (word for word in sys.argv[1:] if not word.startswith("-"))
    with (home / "calls").open("a") as calls:
        calls.write(" ".join([verb, *names]) + "\n")
    fail_if_told_to(home, " ".join([verb, *names]))
    if verb == "daemon-reload":
        loaded = {p.name: Unit(home, scope, p.name).text for p in (home / scope).glob("*.service")}
        (home / "state" / f"{scope}-loaded.json").write_text(json.dumps(loaded))
        return
    unit = Unit(home, scope, names[0])
    if verb == "show":
        print("\n".join(f"{name}={value}" for name, value in unit.show().items()))
    elif verb == "cat":
        print(unit.text or sys.exit(f"No files found for {unit.name}."))
    elif verb in ("enable", "disable"):
        unit.note(enabled=verb == "enable")
    for each in {"stop": [*unit.dependents, unit], "restart": [unit]}.get(verb, []):
        each.stop()
    for name in names if verb in ("start", "restart") else []:
        Unit(home, scope, name).start()
