"""tune demo: tune a small real model, with nothing else installed."""

import time
from dataclasses import replace

from tuner.preparation.downloads import CONDA_FORGE, provide_demo_model
from tuner.preparation.request import Request
from tuner.progress import Listener

_CTX = 2048
_PROMPT_TOKENS = 512
_GEN_TOKENS = 48
_TIME_S = 160


def demo_request(request: Request, listener: Listener) -> Request:
    """Return the user's options, completed with a model, a server and a job of three minutes."""
    workload, ctx = request.workload, request.workload.ctx or _CTX + request.workload.cached_tokens
    prompt_tokens = workload.prompt_tokens or min(_PROMPT_TOKENS, ctx // 2)
    gen_tokens = workload.gen_tokens or min(_GEN_TOKENS, ctx // 4)
    return replace(
        request,
        models=[provide_demo_model(listener)],
        hardware=replace(request.hardware, server=request.hardware.server or CONDA_FORGE),
        workload=replace(workload, ctx=ctx, prompt_tokens=prompt_tokens, gen_tokens=gen_tokens),
        search=replace(request.search, time_s=request.search.time_s or _TIME_S),
        started=time.monotonic(),
    )
