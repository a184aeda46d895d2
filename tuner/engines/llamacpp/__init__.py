"""The llama.cpp engine. The names here are those of the `Engine` protocol."""

from tuner.engines.base import EngineJob
from tuner.engines.llamacpp.adapt import adapt_params, complete_knobs
from tuner.engines.llamacpp.build import (
    PROGRAMS_IN_IMAGES,
    build_files,
    code_loaded_elsewhere,
    command_of,
    find_server,
    inspect_build,
    install_server,
    locate_server,
    server_view,
)
from tuner.engines.llamacpp.catalog import named_model
from tuner.engines.llamacpp.client import connect
from tuner.engines.llamacpp.command import (
    extends_context,
    flags_to_exceed_training,
    on_other_devices,
    router_preset,
)
from tuner.engines.llamacpp.context import slot_context
from tuner.engines.llamacpp.edits import flag_change
from tuner.engines.llamacpp.environment import (
    affects_server,
    child_environment,
    config_file_overrides,
    config_files,
    inherit_environment,
)
from tuner.engines.llamacpp.flags import (
    SERVING,
    is_decided_by_final,
    is_router,
    is_tuned,
    read_baseline,
    sort_fixed_flags,
)
from tuner.engines.llamacpp.job import LlamaJob
from tuner.engines.llamacpp.knobs import KNOBS, departures, traits, uses_one_gpu
from tuner.engines.llamacpp.model import read_model
from tuner.engines.llamacpp.pooling import flags_to_serve, longest_input, serves
from tuner.engines.llamacpp.presets import edit_presets, is_presets, read_presets, router_for

JOB: type[EngineJob] = LlamaJob
as_flags = KNOBS.as_flags
