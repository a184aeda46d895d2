"""The test's side of the systemctl stand-in, and systemd's real parser."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from support.command import wait_until
from support.systemctl import Unit
from tuner.system import free_port

NAME = "llama.service"
needs_analyze = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="no systemd-analyze")


def verify(*paths, debug=False):
    """What systemd-analyze says of units that it accepts."""
    env = os.environ | {"SYSTEMD_LOG_LEVEL": "debug" if debug else "info", "LC_ALL": "C.UTF-8"}
    done = subprocess.run(["systemd-analyze", "verify", *paths], env=env, capture_output=True)
    said = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 0, said[-2000:]
    return said


class Systemd:
    def __init__(self, folder, env=None, scope="user"):
        self.home, self.scope, self.port = folder / "systemd", scope, free_port()
        for inner in ("bin", "state", "user", "system"):
            (self.home / inner).mkdir(parents=True)
        program = self.home / "bin" / "systemctl"
        program.write_text(
            f"#!{sys.executable} -S\nimport sys\nsys.path += [{str(Path(__file__).parent)!r}]\n"
            "import systemctl\nsystemctl.main()\n"
        )
        program.chmod(0o755)
        program.with_name("systemd-run").symlink_to(program)
        self.fail()
        self.units = self.home / scope
        self.drop_in = self.units / f"{NAME}.d" / "zz-tune.conf"
        self.env = (env or {}) | {
            "FAKE_SYSTEMD": str(self.home),
            "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
            "XDG_CONFIG_HOME": str(folder),
        }
        self.argv = [str(program), f"--{scope}"]

    def unit(self, name=NAME):
        return Unit(self.home, self.scope, name)

    def control(self, *words):
        done = subprocess.run([*self.argv, *words], env=os.environ | self.env, capture_output=True)
        return done.returncode

    def serve(self, argv, *settings, raw=""):
        """Write a unit by hand, and start it."""
        command = shlex.join(map(str, argv)).replace("'", '"')  # The stand-in reads only these.
        start = f"ExecStart={command} --port {self.port} {raw}".strip()
        lines = ["[Service]", start, "Restart=on-failure", *settings]
        (self.units / NAME).write_text("\n".join(lines) + "\n")
        self.control("start", NAME)

    def fail(self, faults=None):
        (self.home / "faults.json").write_text(json.dumps(faults or {}))

    def journal(self, name):
        return (self.home / f"{name}.journal").read_text()

    def files(self):
        return {path: path.read_text() for path in self.units.rglob("*") if path.is_file()}

    def running(self):
        """The service's arguments, once it has given a completion."""
        wait_until(lambda: self.ask().is_success, 20)
        return psutil.Process(self.unit().show()["MainPID"]).cmdline()

    def ask(self, key="sesame"):
        try:
            return httpx.post(
                f"http://127.0.0.1:{self.port}/completion",
                json={"prompt": "Hello", "n_predict": 4, "ignore_eos": True},
                headers={"Authorization": f"Bearer {key}"},
                trust_env=False,
                verify=False,
            )
        except httpx.TransportError:
            return httpx.Response(503)

    def shut_down(self):
        for unit in self.unit().others():
            unit.transient.unlink(missing_ok=True)
        for unit in self.unit().others():
            unit.kill(signal.SIGKILL)
            unit.stop()
