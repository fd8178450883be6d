import gzip
import json
import re
import time

import pytest
import torch

from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models.common.tower import PatchEmbedding
from tests.support import train

PARTS = ["data", "tower", "decoder", "head", "collectives", "optimizer", "idle"]


def test_a_dear_backward_pass_is_put_down_to_its_part(noisy_models, chat_shards, tmp_path, monkeypatch):
    """The first stage's tower computes for long, and the second stage waits for it."""

    def toil(_):
        matrix, until = torch.rand(400, 400), time.monotonic() + 0.1
        while time.monotonic() < until:
            matrix @ matrix

    def embed(self, patches, plain=PatchEmbedding.forward):
        (output := plain(self, patches)).register_hook(toil)
        return output

    monkeypatch.setattr(PatchEmbedding, "forward", embed)
    train(noisy_models("qwen2_vl"), chat_shards, tmp_path, "train.steps=2 run.profile=[2,5] parallel.pipeline=2", 2)
    header, *rows = re.search(
        r"The time of steps 2 to 2.*\n(.*)\n(.*)\n(.*)", (tmp_path / "train.log").read_text()
    ).groups()
    assert header.split()[-7:] == PARTS
    first, last = (dict(zip(PARTS, map(float, row.replace("%", "").split()[-7:]), strict=True)) for row in rows)
    assert max(first, key=first.get) == "tower" and first["head"] == 0 < first["decoder"]
    assert max(last, key=last.get) == "collectives" and last["tower"] == 0 < last["head"]
    assert sum(first.values()) == pytest.approx(100, abs=0.5)
    with gzip.open(tmp_path / "profile/steps-2-2-rank-1.json.gz") as trace:
        assert "aten::mm" in {event.get("name") for event in json.load(trace)["traceEvents"]}


@pytest.mark.parametrize("steps", ["[3]", "[3,2]", "[0,1]", "[1,2,3]", "5"])
def test_it_takes_a_first_and_a_last_step(steps):
    with pytest.raises(UserError, match=r"run\.profile"):
        parse_config([f"run.profile={steps}"])
