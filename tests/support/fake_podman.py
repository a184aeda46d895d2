"""A stand-in for podman and docker, whose containers are plain processes that outlive the client.

It has no file system of its own, so it maps mounted paths back. Its answers are shaped from those
of Podman 5.8 in tests/data/containers, and the launchers' contract holds it to the real one.
"""

import contextlib
import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

DATA = Path(__file__).parents[1] / "data" / "containers"
_SWITCHES = ("--rm", "--no-healthcheck", "--detach", "--init")


class FakeRuntime:
    """The stand-in, installed as both programs in a folder that `env` puts first on PATH."""

    def __init__(self, home):
        self.home = home
        for folder in ("bin", "images", "containers"):
            (home / folder).mkdir(parents=True)
        for name in ("podman", "docker"):
            script = f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "{home}" "$@"\n'
            (home / "bin" / name).write_text(script)
            (home / "bin" / name).chmod(0o755)
        self.env = {"PATH": f"{home}/bin:{os.environ['PATH']}"}

    def add_image(self, name, files=None, digest=None, **config):
        """`files` gives the path on this machine of each folder in the image."""
        image = json.loads((DATA / "image.json").read_text())
        image |= {"Id": digest or image["Id"], "Config": image["Config"] | config}
        _image_file(self.home, name).write_text(json.dumps(image | {"files": files or {}}))
        return name

    def containers(self):
        return [path.name for path in (self.home / "containers").iterdir()]


def _image_file(home, name):
    return home / "images" / name.replace("/", "_")


def _run(home, words):
    options = []
    while words[0].startswith("-"):
        options.append((name := words.pop(0), None if name in _SWITCHES else words.pop(0)))
    last, image = dict(options), json.loads(_image_file(home, words.pop(0)).read_text())
    env, places = dict(each.split("=", 1) for each in image["Config"]["Env"]), image["files"]
    for name, value in options:
        if name == "--env" and ("=" in value or value in os.environ):
            env.update([value.split("=", 1) if "=" in value else (value, os.environ[value])])
        elif name == "--volume":
            places[value.split(":")[1]] = value.split(":")[0]
        elif name == "--mount":
            fields = dict(field.partition("=")[::2] for field in next(csv.reader([value])))
            places[fields["target"]] = fields["source"]

    def outside(word):
        at = next((at for at in places if Path(word).is_relative_to(at)), None)
        return places[at] + word.removeprefix(at) if at else word

    first = [last["--entrypoint"]] if "--entrypoint" in last else image["Config"]["Entrypoint"]
    try:
        child = subprocess.Popen(map(outside, [*first, *words]), env=env, start_new_session=True)
    except FileNotFoundError:
        return 127
    record = home / "containers" / last.get("--name", str(child.pid))
    labels = dict(value.split("=", 1) for name, value in options if name == "--label")
    about = {"Id": record.name, "State": {"Pid": child.pid}, "Config": {"Labels": labels}}
    record.write_text(json.dumps(about))
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    code = child.wait()
    record.unlink(missing_ok=True)
    return 128 - code if code < 0 else code


def main(home, words):
    containers = home / "containers"
    match words:
        case ["info", *_]:
            print("{}")
        case ["image", "inspect", "--", name] if _image_file(home, name).exists():
            print(f"[{_image_file(home, name).read_text()}]")
        case ["image", "inspect", "--", name]:
            return f"Error: {name}: image not known"
        case ["container", "inspect", "--", *names] if all(
            (containers / n).exists() for n in names
        ):
            print(f"[{','.join((containers / name).read_text() for name in names)}]")
        case ["ps", *_]:
            print(*(path.name for path in containers.iterdir()))
        case ["rm" | "kill", *_, name]:
            with contextlib.suppress(OSError):
                pid = json.loads((containers / name).read_text())["State"]["Pid"]
                os.killpg(pid, signal.SIGKILL)
            (containers / name).unlink(missing_ok=True)
        case ["run", *rest]:
            return _run(home, rest)
        case _:
            return f"Error: no such {words[0]}"
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
