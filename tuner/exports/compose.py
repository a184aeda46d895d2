"""FINAL as an override for the user's Compose file."""

import math
from pathlib import Path

import yaml

from tuner import system
from tuner.exports.base import Export, Source
from tuner.exports.container import definition_path, replacement
from tuner.launchers.run_line import is_file
from tuner.launches.containers.compose import project_of, up_command
from tuner.launches.reader import parse_command
from tuner.launches.served import commented, provenance


def export(source: Source) -> Export:
    launch = source.run.manifest.launch
    path = definition_path(source, next(iter(launch.compose_files), None), "a Compose file")
    tuned = [] if source.request.drop_in else map(Path, launch.compose_files)
    up = system.shell_line(up_command(list(dict.fromkeys([*tuned, *project_of(path).files]))))
    only = [launch.service] if launch.service else []
    theirs = parse_command(up, serving=source.engine.SERVING, only=only)
    new = replacement(source, path, theirs)
    service = {
        "image": new.image,
        "entrypoint": [new.program],
        "command": new.arguments,
        "environment": new.env,
        "volumes": [
            {
                "type": "bind",
                "source": each.source,
                "target": each.target,
                "read_only": is_file(each),
            }
            for each in new.mounts
        ],
    }
    stated = {"services": {theirs.service: {key: value for key, value in service.items() if value}}}
    text = yaml.safe_dump(stated, sort_keys=False, default_flow_style=None, width=math.inf)
    content = commented(provenance(source.final)) + text.replace("$", "$$")
    output = source.request.output.absolute() if source.request.output else Path("THIS_FILE")
    start = up_command(list(dict.fromkeys([*theirs.compose_files, output])), "-d")
    return Export(content, [f"Start it with: {system.shell_line(start)}", *new.notes])
