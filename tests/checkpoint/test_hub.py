"""Hub ids, through the real client and a stand-in server."""

import json
import shutil
import socket
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
from huggingface_hub import constants

from megatron_patch import api
from megatron_patch.checkpoint.hub import fetch, fetching_together
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.runtime.groups import from_all_ranks, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.training.state import read_state
from tests.families.internvl.test_assembly import parts  # noqa: F401
from tests.hub import as_new_process, serving
from tests.models.tuning.peers import write_peft_adapter
from tests.search.searching import write_owl
from tests.support import assert_same_tensors, edit_json, read_tensors, rewrite_tensors, run_settings, train

pytestmark = pytest.mark.timeout(200)
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def files(tmp_path):
    (folder := tmp_path / "files").mkdir()
    for name in ("config.json", "model.safetensors", "README.md"):
        (folder / name).write_text(name)
    return folder


def test_one_process_asks_once_and_keeps_to_its_commit(hub, files, tmp_path):
    commit = hub.push("owner/model", files)
    assert [file.name for file in fetch("owner/model", weights=False).iterdir()] == ["config.json"]
    hub.push("owner/model", shutil.copytree(files, tmp_path / "later"))
    folder = fetch("owner/model", weights=True)
    assert folder.name == commit and (folder / "model.safetensors").exists()
    assert len(set(asked := hub.take_requests())) == len(asked)
    assert {fetch(name, weights=True) for name in ("owner/model", f"owner/model@{commit}")} == {folder}
    assert hub.take_requests() == []


@pytest.mark.parametrize(
    ("name", "state", "message"),
    [
        ("owner/model", "gated", r"is gated\. Ask for access at http://127.0.0.1:\d+/owner/model.*HF_TOKEN"),
        ("owner/model", "overloaded", r"too many requests \(429\)\. Try again"),
        ("owner/typo", None, "no such model. Check the name; if the model is private"),
        ("owner/model@refs/pr/9", None, "revision refs/pr/9: the model has no such branch"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, files, name, state, message):
    hub.push("owner/model", files)
    vars(hub)[state] = True
    with pytest.raises(UserError, match=message):
        fetch(name, weights=True)


def test_a_full_cache_outlasts_a_429(hub, files, monkeypatch, tmp_path):
    hub.push("owner/model", files)
    folder, hub.overloaded = fetch("owner/model", weights=True), True
    as_new_process(monkeypatch, tmp_path / "cache")
    assert fetch("owner/model", weights=True) == folder


def fetch_on_nodes(caches, path):
    """Two ranks on each node."""
    everyone, node = long_timeout_group(), dist.get_rank() // 2
    socket.gethostname, constants.HF_HUB_CACHE = lambda: f"node{node}", str(caches[node])
    with fetching_together(everyone.rank(), partial(from_all_ranks, everyone)):
        folder = fetch(path[node], weights=True)
    return from_all_ranks(everyone, (folder, (folder / "model.safetensors").read_text()))


@pytest.mark.parametrize("caches", [["shared", "shared"], ["first", "second"]])
def test_each_cache_is_filled_once_with_the_commit_that_rank_0_chose(hub, files, tmp_path, caches):
    commit, caches = hub.push("owner/model", files), [tmp_path / name for name in caches]
    found = run_ranks(Launch("cpu", 4, False), partial(fetch_on_nodes, caches, ["owner/model"] * 2))
    snapshots = [cache / "models--owner--model/snapshots" / commit for cache in caches]
    assert found == [(snapshots[rank // 2], "model.safetensors") for rank in range(4)]
    asked = hub.take_requests()
    assert asked.count(f"GET /owner/model/resolve/{commit}/model.safetensors") == len(set(caches))
    assert asked.count("GET /api/models/owner/model/revision/main") == 1


def test_a_folder_that_one_node_lacks_is_not_looked_for_on_the_hub(hub, files, tmp_path):
    with pytest.raises(UserError, match="node1 has no folder models/ours"):
        run_ranks(Launch("cpu", 3, False), partial(fetch_on_nodes, [tmp_path] * 2, [str(files), "models/ours"]))
    assert hub.take_requests() == []


@pytest.fixture
def tiny(noisy_models):
    return noisy_models("qwen2_vl", num_hidden_layers=1)


@pytest.fixture
def whole_model(hub, tiny):
    hub.push("owner/model", tiny)
    return ["model.path=owner/model"]


@pytest.fixture
def adapter_and_base(hub, tiny, tmp_path):
    hub.push("owner/base", tiny, branch="v1")
    write_peft_adapter(tiny, folder := tmp_path / "adapter", target_modules=["q_proj"])
    edit_json(folder / "adapter_config.json", base_model_name_or_path="owner/base", revision="v1")
    hub.push("owner/adapter", folder)
    return ["lora.path=owner/adapter"]


@pytest.fixture
def two_parts(hub, parts):  # noqa: F811
    hub.push("owner/vision", parts / "dino")
    hub.push("owner/language", parts / "llama", branch="v1")
    return ["model.vision=owner/vision", "model.language=owner/language@v1", "model.image_size=56"]


@pytest.mark.slow
def test_a_plan_downloads_no_weights_of_parts_or_of_a_locators_encoder(hub, two_parts, tiny, tmp_path):
    hub.push("owner/owl", write_owl(tmp_path / "owl"))
    for keys in (two_parts, [f"model.path={tiny}", "train.task=search", "locator.encoder=owner/owl"]):
        assert api.plan_command([*keys, "data.seq_length=256"], 1, "H100", None, False).fits
        asked = " ".join(hub.take_requests())
        assert "config.json" in asked and "safetensors" not in asked


@pytest.mark.parametrize(
    ("command", "name", "ranks"),
    [
        ("train", "whole_model", 2),
        slow("train", "whole_model", 8),
        slow("verify", "whole_model", 8),
        slow("train", "adapter_and_base", 2),
        slow("train", "two_parts", 2),
    ],
)
def test_many_ranks_ask_no_more_than_one(hub, request, chat_shards, tmp_path, monkeypatch, command, name, ranks):
    model, asked = request.getfixturevalue(name), {}
    for count in (1, ranks):
        as_new_process(monkeypatch, tmp_path / f"cache{count}")
        for cache in ("empty", "full"):
            keys = [*run_settings("null", chat_shards, tmp_path / f"{cache}{count}", "train.steps=1"), *model]
            if command == "train":
                api.train_command(keys, count, export=False)
            else:
                assert api.verify(parse_config(keys), count).passed
            asked[cache, count] = hub.take_requests()
    assert asked["empty", ranks] == asked["empty", 1] and asked["full", ranks] == asked["full", 1]
    assert len(asked["full", 1]) == len(hub.revisions) < len(asked["empty", 1])


def test_a_run_records_its_commit_and_keeps_to_it(hub, tiny, chat_shards, tmp_path):
    model, run = tiny, tmp_path / "run"
    commit, keys = hub.push("owner/model", model, branch="v1"), "lora.rank=2 train.global_batch_size=2"
    listener = type("Crashing", (api.Callback,), {"on_step": lambda *_: 1 / 0})()
    with pytest.raises(ZeroDivisionError):  # before its first checkpoint
        api.train_command(run_settings("owner/model@v1", chat_shards, run, keys), callbacks=[listener])
    rewrite_tensors(shutil.copytree(model, tmp_path / "later"), lambda old: {n: t * 2 for n, t in old.items()})
    later = hub.push("owner/model", tmp_path / "later", branch="v1")
    hub.take_requests()

    train("owner/model@v1", chat_shards, run, f"{keys} train.steps=1 optimizer.lr=0")
    assert_same_tensors(read_tensors(run / "hf"), read_tensors(model))
    assert read_state(run / "checkpoints/step_0000001").commits == {"owner/model@v1": commit}
    assert f"owner/model@v1 is at commit {commit}" in (run / "train.log").read_text()
    adapter = json.loads(Path(run, "adapter/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("owner/model", commit)

    for name in ("owner/model@v1", f"owner/model@{commit}"):
        assert "Would resume" in api.dry_run([str(run), f"model.path={name}", "train.steps=2"])
    with pytest.raises(UserError, match="is now another model"):
        api.dry_run([str(run), f"model.path=owner/model@{later}", "train.steps=2"])
    assert hub.take_requests() == []
