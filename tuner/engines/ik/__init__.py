"""The ik_llama.cpp engine. Each name of `Engine` that is not defined here is llama.cpp's."""

from functools import partial

from tuner.engines import llamacpp
from tuner.engines.ik.build import inspect_build, server_view
from tuner.engines.ik.client import connect
from tuner.engines.ik.flags import (
    DIALECT,
    SERVING,
    config_file_overrides,
    config_files,
    flags_to_serve,
    read_baseline,
    slot_context,
    sort_fixed_flags,
)
from tuner.engines.ik.job import IkJob, as_flags
from tuner.engines.ik.knobs import KNOBS, complete_knobs

__all__ = [
    "KNOBS",
    "SERVING",
    "as_flags",
    "complete_knobs",
    "config_file_overrides",
    "config_files",
    "connect",
    "flags_to_serve",
    "inspect_build",
    "read_baseline",
    "server_view",
    "slot_context",
    "sort_fixed_flags",
]

JOB = IkJob
adapt_params = partial(llamacpp.adapt_params, dialect=DIALECT)
flag_change = partial(llamacpp.flag_change, dialect=DIALECT)
is_decided_by_final = partial(llamacpp.is_decided_by_final, dialect=DIALECT)
is_tuned = partial(llamacpp.is_tuned, dialect=DIALECT)
departures = partial(llamacpp.departures, table=KNOBS)


def __getattr__(name: str) -> object:
    return getattr(llamacpp, name)
