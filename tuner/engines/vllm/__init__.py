"""The vLLM engine. The names here are those of the `Engine` protocol."""

from tuner.engines.base import EngineJob
from tuner.engines.vllm.baseline import read_baseline, slot_context
from tuner.engines.vllm.build import (
    PROGRAMS_IN_IMAGES,
    build_files,
    code_loaded_elsewhere,
    command_of,
    find_server,
    inspect_build,
    locate_server,
    server_view,
)
from tuner.engines.vllm.catalog import named_model
from tuner.engines.vllm.client import connect
from tuner.engines.vllm.environment import (
    affects_server,
    child_environment,
    config_file_overrides,
    config_files,
    inherit_environment,
)
from tuner.engines.vllm.flags import (
    SERVING,
    extends_context,
    is_decided_by_final,
    is_tuned,
    sort_fixed_flags,
)
from tuner.engines.vllm.job import VllmJob
from tuner.engines.vllm.knobs import KNOBS, departures, traits, uses_one_gpu
from tuner.engines.vllm.model import read_model
from tuner.engines.vllm.rules import adapt_params, complete_knobs
from tuner.engines.vllm.unsupported import (
    edit_presets,
    flag_change,
    flags_to_exceed_training,
    flags_to_serve,
    install_server,
    is_presets,
    is_router,
    longest_input,
    on_other_devices,
    read_presets,
    router_for,
    router_preset,
    serves,
)

JOB: type[EngineJob] = VllmJob
as_flags = KNOBS.as_flags
