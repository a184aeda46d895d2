"""The guest as its owner uses it: a llama.service, the units that need it, and tune."""

import json
import shlex
import time

FIRST_RELEASE = "8eb90c5"
SERVER = "/srv/llama/llama-server"
FLAGS = "-m /srv/model.gguf -c 256 -np 1 -t 1 --port 8080"
QUICK = "--trials 0 --space /etc/space.yaml --prompt-tokens 16 --gen-tokens 8"
JOB = "llama-retune.service"
_USER = "runuser -u llama -- env -C /home/llama XDG_RUNTIME_DIR=/run/user/1000 sh -ec"


class Box:
    def __init__(self, guest):
        self.guest, self.is_user = guest, False
        self.units, self.run_folder = "/etc/systemd/system", "/var/lib/tune/llama"
        self.owners = {"llama.service": True}
        """The owner's units, and whether each is meant to be running."""

    def become_a_user(self):
        self.sh(
            f"rm {self.units}/llama.service; systemctl daemon-reload; systemctl start user@1000"
        )
        self.is_user = True
        self.units, self.run_folder = "/home/llama/.config/systemd/user", "/home/llama/run"

    def run(self, script):
        return self.guest.run(f"{_USER} {shlex.quote(script)}" if self.is_user else script)

    def sh(self, script, expect=0):
        exit_code, output = self.run(f"set -e; {script}")
        assert (exit_code, "Traceback" in output) == (expect, False), f"{script}\n{output}"
        return output.strip()

    def systemctl(self, words, expect=0):
        return self.sh(f"systemctl {'--user ' * self.is_user}{words}", expect)

    def show(self, name, unit="llama.service"):
        return self.systemctl(f"show --value --property={name} {unit}")

    def write(self, path, *lines):
        text = shlex.quote("".join(f"{line}\n" for line in lines))
        self.sh(f"mkdir -p $(dirname {path}); printf %s {text} >{path}")

    def add_unit(self, name, about=(), service=("ExecStart=/bin/sleep infinity",), running=True):
        self.write(f"{self.units}/{name}", "[Unit]", *about, "[Service]", *service)
        self.systemctl("daemon-reload")
        self.owners[name] = running
        if running:
            self.systemctl(f"restart {name}")

    def serve(self, *settings, flags=f"{FLAGS} --api-key ${{KEY}}", about=(), running=True):
        """Write llama.service by hand, and start it. Its key is `old`."""
        key = ["Environment=KEY=old"] if "${KEY}" in flags else []
        service = [f"ExecStart={SERVER} {flags}", *key, "Environment=OMP_NUM_THREADS=1", *settings]
        account = [] if self.is_user else ["User=llama"]
        self.add_unit("llama.service", about, account + service, running)
        if running:
            self.wait_for(lambda: self.status() == 200)

    def tune_first(self):
        self.guest.write("/etc/space.yaml", "knobs: {}\n")
        unit = "--baseline llama.service --stop-unit llama.service"
        self.sh(f"tune {unit} {QUICK} --out {self.run_folder}")

    def deploy(self, options="--nightly --idle 0.5s", expect=0):
        return self.sh(f"tune deploy {self.run_folder} --unit llama.service {options}", expect)

    def upgrade(self):
        """Make the build another one, as far as its fingerprint goes."""
        library = "/srv/llama/libmtmd.so.1.0.0"
        self.guest.sh(f"{{ cat {library}; echo; }} >{library}.new; mv {library}.new {library}")

    def make_deploy_due(self):
        """Give the job a night that stops and restarts the service, with no retune between."""
        self.guest.sh(
            f"""sed -i 's/"round": .*[0-9]/"round": 0/' {self.run_folder}/deployed.json"""
        )

    def night(self):
        """Run the job. Return its exit status, and what it logged."""
        logged = len(self.journal())
        self.run(f"systemctl {'--user ' * self.is_user}start {JOB}")
        return int(self.show("ExecMainStatus", JOB)), self.journal()[logged:]

    def begin_night(self):
        """Start the job after an upgrade, and return once it has a trial's server running."""
        self.upgrade()
        self.systemctl(f"start --no-block {JOB}")
        self.wait_for_trial()

    def wait_for_trial(self):
        self.guest.sh("until pgrep -f 'llama-server.* -l[v] 4'; do sleep 0.5; done", 300)

    def wait_for_end(self, unit=JOB):
        self.wait_for(lambda: self.show("ActiveState", unit) in ("inactive", "failed"), 400)

    def journal(self, unit=JOB):
        field = f"_SYSTEMD_USER_UNIT={unit}" if self.is_user else f"--unit={unit}"
        return self.guest.sh(f"journalctl --sync; journalctl --quiet --output=cat {field}")

    def status(self, key="old", port=8080):
        """Return the HTTP status of a request for a completion, or 0 if nothing listens."""
        request = f"""-H 'Authorization: Bearer {key}' -d '{{"prompt": "Hi", "n_predict": 2}}'"""
        curl = f"curl -s -o /dev/null -w '%{{http_code}}' {request} 127.0.0.1:{port}/completion"
        return int(self.guest.run(curl)[1])

    def wait_for(self, condition, timeout_s=90):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            time.sleep(1)  # Each question takes time from the guest's one CPU.

    def argv(self):
        return self.guest.sh(f"cat /proc/{self.show('MainPID')}/cmdline").split("\0")[:-1]

    def record(self, name="final.json"):
        return json.loads(self.guest.sh(f"cat {self.run_folder}/{name}"))

    def runs_final(self):
        final, env = self.record(), self.guest.sh(f"cat /proc/{self.show('MainPID')}/environ")
        variables = {f"{name}={value}" for name, value in final["env"].items()}
        has_command = self.argv()[: len(final["command"])] == final["command"]
        return has_command and variables <= set(env.split("\0"))

    def check_is_as_left(self):
        """Check that the owner's units run as they were left, with nothing of tune's beside."""
        self.wait_for(lambda: self._found() == (self.owners, [], ""), 45)

    def _found(self):
        states = self.run(f"systemctl {'--user ' * self.is_user}is-active {' '.join(self.owners)}")
        running = dict(zip(self.owners, (s == "active" for s in states[1].split()), strict=True))
        servers = self.guest.run("ps -C llama-server -o cgroup=")[1].split()
        strays = [group for group in servers if not group.endswith("/llama.service")]
        leftovers = self.systemctl("list-units --no-legend '*-pause*' '*-client-*'")
        leftovers += self.sh(f"find {self.units} -name tune-paused -o -name tune-due")
        if (running, strays, leftovers) != (self.owners, [], ""):
            print(running, strays, leftovers)
        return running, strays, leftovers
