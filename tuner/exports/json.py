"""FINAL's record as JSON, with the whole command that starts it."""

import json

from tuner.exports.base import Export, Source


def export(source: Source) -> Export:
    launch = source.launch
    fields = {"env": launch.outer_env, "argv": launch.argv, "unset_env": launch.outer_unset}
    record = source.final.model_dump(mode="json") | fields | {"withheld_env": launch.withheld}
    return Export(json.dumps(record, indent=2) + "\n", source.launch_notes())
