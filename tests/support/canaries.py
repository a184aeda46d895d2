"""Planted secrets, and the search for them in what tune writes."""

from support.command import FORMATS, run_tune

SECRETS = {
    "PGPASSWORD": "canary-1",
    "GITHUB_PAT": "canary-2",
    "https_proxy": "http://me:canary-3@127.0.0.1:9",
    "VK_ACCESS_TOKEN": "canary-4",
}


def leaks_in(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path for path in files if b"canary" in path.read_bytes()]


def exports_of(run, folder, env=None):
    folder.mkdir()
    for kind in FORMATS:
        run_tune("export", run, "--format", kind, "--output", folder / kind, env=env)
    run_tune("report", run, "--output", folder / "report")
    return folder


def all_had(launches, variables):
    return bool(launches) and all(each["env"].items() >= variables.items() for each in launches)
