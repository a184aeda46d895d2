"""The memory plan beside what a real llama.cpp does, on two software GPUs."""

from dataclasses import replace

from simulation import shapes
from support.command import running, wait_until
from support.servers import conda_server
from tuner.llamacpp.client import address_flags, free_port
from tuner.progress import Listener
from tuner.workflows.inspection import inspect
from tuner.workflows.preparation import prepare
from tuner.workflows.request import Request

EXPERTS_AND_LIMITS = [(0, [60, 60]), (0, [36, 24]), (32, [90, 90]), (32, [60, 44])]
"""For a tiny model of 12 layers. With unequal limits it does not fit whole."""

# lavapipe takes no tensor over 128 MiB, hence the small vocabulary and at most 224 experts.
FULL_SIZE = {
    "70B dense": replace(shapes.DENSE_70B, vocabulary=16000),
    "30B MoE": replace(shapes.MOE_30B, vocabulary=16000),
    "35B hybrid MoE": replace(shapes.HYBRID_MOE_35B, vocabulary=16000, experts=224, layers=48),
    "27B sliding window": replace(shapes.SLIDING_27B, vocabulary=16000),
}


def prepared_for(model, build="9222", **options):
    request = Request(models=[model], server=str(conda_server(build)), **options)
    site, _ = inspect(request, Listener())
    return prepare(site, site.manifest.jobs[0], {}, Listener())


def load_log(prepared, params, folder):
    """Without a warm-up, so that no shader is compiled. Level 5 names each layer's device."""
    flags = [*address_flags(free_port()), "--no-warmup", "-lv", "5"]
    log = folder / "server.log"
    with log.open("w") as file, running([*prepared.renderer.command(params), *flags], stderr=file):
        wait_until(lambda: "model loaded" in log.read_text(errors="replace"))
    return log.read_text(errors="replace")


def limits_that_overflow(model):
    return [int(model.stat().st_size / 2**20 * share) for share in (0.4, 0.25)]


def plans_with_header_estimates(problem):
    planner, stock = problem.planner, problem.grid.stock
    for choices in (stock, stock | {"ub": 1024, "ctk": "q8_0", "ctv": "q8_0"}):
        plan = planner.place(choices)
        yield plan, planner.assess(plan.params, choices, roughly=True).estimate
