"""The main job on a small real model, with nothing else installed."""

import time
from dataclasses import replace

from tuner.progress import Listener
from tuner.workflows.downloads import CONDA_FORGE, provide_demo_model
from tuner.workflows.request import Request

_CTX = 2048
_PROMPT_TOKENS = 512
_GEN_TOKENS = 48
_TIME_S = 160


def demo_request(request: Request, listener: Listener) -> Request:
    """The user's options, completed with a model, a server and a job of about three minutes."""
    ctx = request.ctx or _CTX
    return replace(
        request,
        models=[provide_demo_model(listener)],
        server=request.server or CONDA_FORGE,
        ctx=ctx,
        prompt_tokens=request.prompt_tokens or min(_PROMPT_TOKENS, ctx // 2),
        gen_tokens=request.gen_tokens or min(_GEN_TOKENS, ctx // 4),
        time_s=request.time_s or _TIME_S,
        started=time.monotonic(),
    )
