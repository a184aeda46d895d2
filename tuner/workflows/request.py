"""A tuning job as the user asked for it, before anything has been checked."""

from dataclasses import dataclass, field
from pathlib import Path

DEFAULT_CTX = 16 * 1024
DEFAULT_PROMPT_TOKENS = 4096
DEFAULT_GEN_TOKENS = 128


@dataclass(frozen=True)
class Request:
    models: list[Path] = field(default_factory=list)
    gpus: str = "all"
    server: str | None = None
    ctx: int | None = None
    parallel: int = 1
    shared_ctx: bool = False
    prompt_tokens: int | None = None
    gen_tokens: int | None = None
    space: str | None = None
    trials: int = 20
    time_s: float | None = None
    headroom_mib: int = 256
    vram_limit_mib: list[int] | None = None
    validate_ctx: bool = True
    allow_slow_prefill: bool = False
    allow_busy: bool = False
    out: Path | None = None
    seed: int | None = None
    fixed_flags: list[str] = field(default_factory=list)
