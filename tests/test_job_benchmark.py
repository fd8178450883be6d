"""The job benchmark gives no figure for two sides that did different work."""

import shutil
from dataclasses import replace

import pytest

from megatron_patch.errors import UserError
from tests.support import rewrite_tensors
from toolkits.benchmarks.job import check_agreement
from toolkits.benchmarks.job_contenders import Job, Outcome


def test_other_tokens_losses_or_weights_are_refused(noisy_models, tmp_path):
    model = noisy_models("qwen2_5_vl")

    def export(name, change):
        rewrite_tensors(shutil.copytree(model, tmp_path / name), change)
        return tmp_path / name

    trained = export("trained", lambda tensors: {name: value + 0.01 for name, value in tensors.items()})
    further = export("further", lambda tensors: {name: value + 0.011 for name, value in tensors.items()})
    partial = export("partial", lambda tensors: dict(list(tensors.items())[1:]))
    job = Job(model, tmp_path, 8, "cpu", "fp32", trains_tower=True)
    ours = Outcome(trained, {"tokens": 100}, [5.0, 4.0], (1.0, 1.0, 1.0), 3.0)
    assert "differ by 0.00%" in list(check_agreement(job, ours, ours))[-1]
    for message, theirs in {
        "The jobs differ": replace(ours, work={"tokens": 101}),
        "At step 2": replace(ours, losses=[5.0, 4.1]),
        "apart": replace(ours, export=further),
        "not a whole model": replace(ours, export=partial),
    }.items():
        with pytest.raises(UserError, match=message):
            list(check_agreement(job, ours, theirs))
