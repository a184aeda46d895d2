"""Having the hardware to ourselves: this machine's, or a cluster's."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from tuner.gpu.occupancy import check_cpu, check_neighbours, claim_gpus
from tuner.llamacpp.fingerprints import with_surroundings
from tuner.progress import Listener
from tuner.runners.cluster.connection import LOCAL, connected
from tuner.workflows.inspection import Site


def cluster(address: str | None, listener: Listener) -> contextlib.AbstractContextManager[None]:
    if not address:
        return contextlib.nullcontext()
    listener.say(f"{'Starting' if address == LOCAL else 'Joining'} Ray, and checking its workers.")
    return connected(address)


@contextlib.contextmanager
def exclusive_hardware(
    site: Site, listener: Listener, *, allow_busy: bool, ray: str | None = None
) -> Iterator[Site]:
    """With `ray`, whose `cluster` must have been entered, the site gains a crew."""
    gpus = site.manifest.hardware.gpus
    with claim_gpus(gpus, listener, allow_busy=allow_busy):
        check_neighbours(gpus, site.cards, listener, allow_busy=allow_busy)
        if not ray:
            check_cpu(listener)
            yield site
            return
    from tuner.runners.cluster.hiring import hired, local_groups

    # The claim has been let go, since each worker makes its own.
    pending = [job for job in site.manifest.jobs if job.model in site.models]
    manifest = with_surroundings(site.manifest.model_copy(update={"jobs": pending}))
    groups = local_groups(manifest, site.build, list(site.cards.values())) if ray == LOCAL else None
    with hired(ray, manifest, groups, listener, allow_busy=allow_busy) as crew:
        yield replace(site, crew=crew)
