"""What tune does with other engines and not with vLLM. Each is refused with what to do instead."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tuner.engines.base import Model
from tuner.engines.vllm.flags import value_in
from tuner.engines.vllm.model import Checkpoint
from tuner.errors import BadInput
from tuner.records import Serves


def serves(flags: Sequence[str], model: Model) -> Serves:
    assert isinstance(model, Checkpoint)
    runner, converted = value_in(flags, "--runner"), value_in(flags, "--convert")
    is_pooling = runner == "pooling" or (model.is_pooling and runner != "generate")
    if is_pooling or converted in ("embed", "classify"):
        _only_generation()
    return Serves.COMPLETIONS


def _only_generation(*_: object) -> NoReturn:
    raise BadInput(
        "With vLLM, tune measures only models that generate text.",
        "To tune embedding or reranking, give llama-server a GGUF of the model.",
    )


def _no_configs(*_: object, **__: object) -> NoReturn:
    raise BadInput(
        "vLLM serves one model, and has no presets.", "Use --format shell, systemd or llama-swap."
    )


def _never(*_: object) -> bool:
    return False


def install_server(*_: object, **__: object) -> NoReturn:
    raise BadInput("tune does not install vLLM.", "Give --server its vllm command or its image.")


def on_other_devices(*_: object) -> NoReturn:
    raise BadInput("A trial of vLLM cannot be moved to other GPUs.", "Leave out --ray.")


def flags_to_exceed_training(path: Path, ctx: int, flags: Sequence[str]) -> list[str]:
    if not value_in(flags, "--hf-overrides"):
        raise BadInput(
            f"A context of {ctx} is more than {path.name} was trained for, which vLLM refuses.",
            "Leave out that rung, or extend the model's RoPE with -- --hf-overrides.",
        )
    return []


is_router = is_presets = _never
router_for = read_presets = edit_presets = flag_change = router_preset = _no_configs
flags_to_serve = longest_input = _only_generation
