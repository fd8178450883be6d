"""The model card and provenance.json of exports and adapters."""

import getpass
import hashlib
import json
import shutil
import threading

import pytest
from huggingface_hub import ModelCard

from megatron_patch import api
from megatron_patch.checkpoint.manifest import Manifest
from megatron_patch.checkpoint.runs import read_metrics
from megatron_patch.models.provenance import public_bases, public_dataset
from megatron_patch.training.saving import Saver
from tests.data.samples import exchange
from tests.hub import serving
from tests.inspection.pages import write_rows
from tests.support import train

TOKEN = "hf_" + "s3cret" * 6


def rows_in(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_rows(path, [exchange(f"Question {number} of {path.parent.name}", "Yes") for number in range(4)])


def facts_of(folder):
    return json.loads((folder / "provenance.json").read_bytes())


def test_a_run_from_the_hub_on_several_datasets(noisy_models, tmp_path, monkeypatch):
    (home := tmp_path / "home/alice").mkdir(parents=True)
    monkeypatch.chdir(home)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    base = shutil.copytree(noisy_models("qwen2_vl", num_hidden_layers=1), tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: qwen\nlicense_link: /home/alice/x\n---\n")
    own, held = rows_in(home / "alice/data.jsonl"), rows_in(home / "held/data.jsonl")
    # The save of step 1 ends after its evaluation, and that of step 2 before.
    evaluated, commit_save, add_metrics = threading.Event(), Saver._commit, Saver.add_metrics

    def adding(saver, step, metrics):
        if step == 2:
            saver.wait()
        add_metrics(saver, step, metrics)
        evaluated.set()

    monkeypatch.setattr(Saver, "_commit", lambda *arguments: evaluated.wait(60) and commit_save(*arguments))
    monkeypatch.setattr(Saver, "add_metrics", adding)
    keys = (
        "lora.rank=2 train.steps=2 train.global_batch_size=2 run.save_every=1 run.eval_first=false data.weights=[3,1]"
    )
    keys += f" optimizer.beta2=0.9 run.background_save=true data.val_path=[{held},hf://datasets/owner/exam]"
    with serving(monkeypatch, home / "cache") as hub:
        commit = hub.push("owner/model", base)
        commits = [hub.push(f"owner/{name}", rows_in(tmp_path / name / "r.jsonl").parent) for name in ("set", "exam")]
        train("owner/model", "[alice/data.jsonl,hf://datasets/owner/set]", run := home / "run", keys)
        checkpoint = shutil.copytree(run / "checkpoints/step_0000002", tmp_path / "moved")
        monkeypatch.setattr(getpass, "getuser", lambda: "data")  # somebody else exports it
        api.convert(str(checkpoint), tmp_path / "again")

    first, last = (line for line in read_metrics(run) if "eval_loss" in line)
    assert Manifest.read(run / "checkpoints/step_0000001").training["metrics"]["eval_loss"] == first["eval_loss"]
    for name in ("README.md", "provenance.json"):
        assert (tmp_path / "again" / name).read_bytes() == (run / "hf" / name).read_bytes()
    for name, kind in {"hf": ("finetune", "transformers"), "adapter": ("adapter", "peft")}.items():
        card = ModelCard.load(run / name / "README.md")
        assert (card.data.base_model_relation, card.data.library_name) == kind and commit in card.text
        assert (card.data.base_model, card.data.datasets) == ("owner/model", ["owner/set"])
        assert (card.data.license, card.data.license_name) == ("other", "qwen")
        assert card.data.pipeline_tag == "image-text-to-text"
        losses = {each.dataset_type: each.metric_value for each in card.data.eval_results if each.metric_type == "loss"}
        assert list(losses) == ["validation", "data.jsonl (2)", "owner/exam"]
        assert list(losses.values()) == [each["eval_loss"] for each in (last, *last["datasets"].values())]
        for file in (run / name).iterdir():
            assert not [secret for secret in ("alice", str(tmp_path), TOKEN) if secret.encode() in file.read_bytes()]

    facts = facts_of(run / "adapter")
    datasets = facts["datasets"]
    assert [each.get("commit") for each in datasets] == [None, commits[0], None, commits[1]]
    assert [each.get("weight") for each in datasets] == [3, 1, None, None]
    assert len({each["fingerprint"] for each in datasets}) == 4
    assert datasets[0]["sha256"] == hashlib.sha256(own.read_bytes()).hexdigest()
    assert (facts["step"], facts["keys"]["optimizer.beta2"]) == (2, 0.9)


def test_a_branch_on_other_data_names_both(noisy_models, chat_shards, tmp_path):
    keys = "train.global_batch_size=2 optimizer.warmup_steps=0 train.steps="
    model = noisy_models("qwen2_vl", num_hidden_layers=1)
    train(model, rows_in(tmp_path / "first.jsonl"), tmp_path / "a", f"{keys}1")
    train(model, chat_shards, tmp_path / "b", f"{keys}2 run.from={tmp_path / 'a'}")
    facts = facts_of(tmp_path / "b/hf")
    assert [(each["name"], each.get("until_step")) for each in facts["datasets"]] == [
        ("first.jsonl", 1),
        ("shards", None),
    ]
    assert list(facts["base_models"][0]) == ["name", "fingerprint"]
    assert ModelCard.load(tmp_path / "b/hf/README.md").data.base_model is None


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("alice/data.jsonl", "data.jsonl"),
        ("/scratch/bob/shards/", "shards"),
        ("/home/bob", "home"),
        ("/data/Alice_rows.jsonl", "user_rows.jsonl"),
        (f"/data/{TOKEN}", "token"),
        ("https://bob:secret@host/rows.tar?user=bob@host&sig=a/b#c", "rows.tar"),
        ("s3://bob:sec/ret@bucket", "bucket"),
        ("https://bob:secret@host", "unnamed"),
        ("x/`<b>|\n.jsonl", "__b___.jsonl"),
    ],
)
def test_a_path_gives_only_its_end_and_never_a_hub_id(monkeypatch, path, name):
    monkeypatch.setattr(getpass, "getuser", lambda: "alice")
    assert [public_dataset(path)] == public_bases({"model_path": path}, None) == [{"name": name}]


def test_a_folder_of_the_hubs_cache_gives_its_id_and_commit():
    (base,) = public_bases({"model_path": f"/home/bob/hub/models--owner--a-1.5b/snapshots/{'a' * 40}"}, None)
    assert (base["hub_id"], base["commit"]) == ("owner/a-1.5b", "a" * 40)
