import pytest
import torch
import transformers

from megatron_patch.config.schema import OptimizerConfig
from megatron_patch.training.schedule import learning_rate


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_decay_is_that_of_transformers(schedule):
    theirs = transformers.get_scheduler(schedule, torch.optim.SGD([torch.zeros(1)], lr=1.0), 3, 20).lr_lambdas[0]
    config = OptimizerConfig(lr=1.0, schedule=schedule, warmup_steps=3)
    assert [learning_rate(config, step, 20) for step in range(4, 21)] == pytest.approx(list(map(theirs, range(3, 20))))
