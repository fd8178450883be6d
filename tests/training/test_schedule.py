import pytest
import torch
import transformers

from megatron_patch.config.schema import OptimizerConfig
from megatron_patch.training.state import learning_rate


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_decay_is_that_of_transformers(schedule):
    theirs = transformers.get_scheduler(schedule, torch.optim.SGD([torch.zeros(1)], lr=1.0), 3, 20).lr_lambdas[0]
    config = OptimizerConfig(lr=1.0, schedule=schedule, warmup_steps=3)
    assert [learning_rate(config, step, 20) for step in range(4, 21)] == pytest.approx(list(map(theirs, range(3, 20))))


def test_warm_up_stable_and_decay_given_as_shares_is_that_of_transformers():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = transformers.get_wsd_schedule(optimizer, 4, 10, num_training_steps=40, decay_type="linear").lr_lambdas[0]
    config = OptimizerConfig(lr=1.0, schedule="wsd", warmup_steps=0.1, decay_steps=0.25)
    ours = [learning_rate(config, step, 40) for step in range(1, 41)]
    assert ours == pytest.approx([0.25, 0.5, 0.75, 1.0, *map(theirs, range(4, 40))])
