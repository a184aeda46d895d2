"""What to do when nothing fits."""

from dataclasses import replace

import pytest

from simulation.job import job_for
from simulation.shapes import DENSE_8B, write_shape
from tuner.engines.llamacpp import read_model
from tuner.report.advice import memory_advice


@pytest.mark.parametrize(
    ("limit_mib", "said"), [(1024, "may use only 1024 MiB"), (65536, "free some memory")]
)
def test_a_units_ram_limit_is_blamed_only_if_more_is_free(tmp_path, limit_mib, said):
    model = read_model(write_shape(tmp_path / "model.gguf", DENSE_8B))
    job = job_for(model, (), 4096, {}, ram_mib=1024)
    limits = replace(job.engine.limits, ram_limit_mib=limit_mib)

    assert said in memory_advice(replace(job, engine=replace(job.engine, limits=limits)), [])
