"""`plan`, the dry run's verdict, and the layout that `train` chooses for itself."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import yaml

import megatron_patch
from megatron_patch import UserError, api
from megatron_patch.cli.main import main
from megatron_patch.config.parse import parse_config
from megatron_patch.models.start import open_start
from megatron_patch.models.tuning.peft_export import write_adapter
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.base import make_task
from megatron_patch.training.fitting import describe_peak
from megatron_patch.training.request import read_request
from tests.regions import building
from tests.search.searching import write_owl
from tests.support import read_metrics, run_settings, train, write_annotations


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The exit status, and what was printed."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            main([word for each in arguments for word in (each.split() if isinstance(each, str) else [str(each)])])
        return caught.value.code, capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture(scope="module")
def large(noisy_models, tmp_path_factory):
    """A tiny model's tokenizer, with the sizes of one of seven billion parameters and no weights."""
    folder = tmp_path_factory.mktemp("large") / "model"
    shutil.copytree(noisy_models("qwen2_vl"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 4, "intermediate_size": 16384}
    text |= {"num_hidden_layers": 28, "vocab_size": 152064, "layer_types": None, "head_dim": 128}
    (text.get("rope_parameters") or text["rope_scaling"])["mrope_section"] = [16, 24, 24]
    config["vision_config"]["hidden_size"] = 4096
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16", "dtype": "bfloat16"}))
    return folder


def test_a_config_alone_is_planned_like_the_whole_folder(run, large, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(large / "config.json", tmp_path / "bare")
    status, printed = run("plan model.path=bare --gpus 4 --gpu a100 --json")
    layouts = json.loads(printed)
    assert status == 0 and layouts == megatron_patch.plan(keys={"model.path": large}, gpus=4, gpu="A100").layouts
    assert [list(each) for each in layouts] == [["keys", "peak_gib", "fits", "step_seconds"]] * 5
    assert sorted(layouts, key=lambda each: each["step_seconds"]) == layouts
    assert all(each["fits"] and each["peak_gib"] <= 78.5 for each in layouts)
    kinds = [f"parallel.{kind}" for kind in ("tensor", "pipeline", "context")]
    assert len({tuple(map(each["keys"].get, kinds)) for each in layouts}) == 5


def copy_without_weights(folder, copy, only):
    copy.mkdir()
    for file in set(folder.glob(only)) - set(folder.glob("*.safetensors")):
        shutil.copy(file, copy)
    return copy


def assert_planned_alike(keys, named, parent, only):
    """With the folders that are `named`, and with copies of them that lack weights."""
    copies = {key: copy_without_weights(folder, parent / key, only) for key, folder in named.items()}
    whole, bare = (megatron_patch.plan(keys=keys | each, gpus=1, gpu="H100") for each in (named, copies))
    assert bare.layouts == [whole.layouts[0] | {"peak_gib": pytest.approx(whole.layouts[0]["peak_gib"], rel=1e-6)}]
    assert all(f"{copy} holds no weights" in bare.text for copy in copies.values())
    return bare


@pytest.mark.parametrize("task", ["preference", "search"])
def test_other_tasks_are_planned_from_configs_alone(noisy_models, tmp_path, task):
    named = {"model.path": noisy_models("qwen2_vl")}
    if task == "search":
        named["locator.encoder"] = write_owl(tmp_path / "owl")
    keys = {"train.task": task, "data.seq_length": 256, "data.max_pixels": 12544}
    assert "no usable tokenizer" in assert_planned_alike(keys, named, tmp_path, "config.json").text


def test_a_captioners_parts_are_planned_without_their_weights(tmp_path):
    named = {"model.vision": building.sam(), "model.language": building.language()}
    assert_planned_alike({}, named | {"regions.encoder": building.encoder()}, tmp_path, "*")


def test_each_remedy_fits_and_nothing_is_written(run, large):
    asked = f"plan model.path={large} data.seq_length=512 --gpu A100-40GB"
    status, printed = run(asked, "--gpus 2 --out plan.yaml")
    assert status == 1 and "NOTHING FITS, so plan.yaml was not written" in printed and " yes " not in printed
    gpus = re.search(r"- --gpus (\d+)", printed)[1]
    assert run(asked, "--gpus", gpus)[0] == 0 and run(asked, "--gpus", int(gpus) // 2)[0] == 1

    asked = f"plan model.path={large} --gpu H100 --gpus 1"
    assert "- lora.rank=16, which changes what is learnt" in run(asked)[1] and run(asked, "lora.rank=16")[0] == 0
    both = re.search(r"- (lora.rank=16 data.seq_length=\d+),", run(asked, "--gpu 4090 data.seq_length=32768")[1])[1]
    assert run(asked, "--gpu 4090", both)[0] == 0
    asked += " lora.rank=16 train.recompute=none data.seq_length=32768"
    assert "Leave out train.recompute. Then this fits" in run(asked)[1]
    length = int(re.search(r"- data.seq_length=(\d+)", run(asked, "train.recompute=full data.seq_length=262144")[1])[1])
    assert [run(asked, f"train.recompute=full data.seq_length={each}")[0] for each in (length, 2 * length)] == [0, 1]


def test_the_default_batch_stays_on_many_gpus_and_its_cost_is_said(large):
    plan = megatron_patch.plan(keys={"model.path": large, "parallel.context": 1}, gpus=64, gpu="H100")
    for each in plan.layouts:
        assert each["keys"]["parallel.tensor"] * each["keys"]["parallel.pipeline"] >= 8
    assert "train.global_batch_size=8 limits data parallelism to 8. With 64" in str(plan)
    with pytest.raises(UserError, match=r"No layout of 8 GPUs goes with these keys. parallel.tensor=3 does not divide"):
        megatron_patch.plan(keys={"model.path": large, "parallel.tensor": 3}, gpus=8, gpu="H100")


def test_a_fixed_key_leaves_those_that_it_needs_to_the_search(large):
    keys = {"model.path": large, "parallel.virtual_pipeline": 2}
    assert megatron_patch.plan(keys=keys, gpus=4, gpu="H100").layouts[0]["keys"]["parallel.pipeline"] > 1
    with pytest.raises(UserError, match=r"needs parallel\.pipeline"):
        api.dry_run([*(f"{key}={value}" for key, value in keys.items()), "data.path=rows.jsonl"])
    with pytest.raises(UserError, match="must list 2 stages"):
        megatron_patch.plan(keys={"model.path": large, "parallel.stage_layers": [1, 1]}, gpus=4, gpu="H100")


def test_advised_keys_override_a_recipes_layout(run, large, tmp_path):
    (tmp_path / "own.yaml").write_text("parallel: {tensor: 4, pipeline: 2, stage_layers: [14, 14]}\nlora: {rank: 8}")
    asked = f"plan own.yaml model.path={large} --gpus 2 --gpu H100"
    keys = re.search(r"No layout.* Leave out .* Then this fits: (.*)", run(asked)[0])[1]
    assert run(asked, keys)[0] == 0


def test_an_adapter_is_planned_without_the_weights_of_its_base(noisy_models, tmp_path):
    base = shutil.copytree(noisy_models("qwen2_vl"), tmp_path / "base")
    write_adapter(open_start(parse_config([f"model.path={base}", "lora.rank=2"])), tmp_path / "adapter", None)
    for file in base.glob("*.safetensors"):
        file.unlink()
    for key in ("lora.path", "model.path"):
        assert megatron_patch.plan(keys={key: tmp_path / "adapter"}, gpus=1, gpu="H100").fits


def test_a_dry_run_counts_a_launchers_ranks(noisy_models, chat_shards, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert "2 rank(s)" in api.dry_run(run_settings(noisy_models("qwen2_vl"), chat_shards, tmp_path, ""))


def test_short_rows_give_the_time_and_the_dearest_one_the_memory(run, large, chat_shards):
    keys = f"model.path={large} data.workers=0 train.epochs=3 parallel.tensor=1 parallel.pipeline=1 parallel.context=1"
    keys += " train.micro_batch_size=1 train.recompute=none"
    (full,), (short,) = (
        json.loads(run("plan", keys, data, "--gpus 8 --gpu h100 --json")[1])
        for data in ("", f"data.path={chat_shards}")
    )
    assert short["peak_gib"] == full["peak_gib"] and short["step_seconds"] < 0.6 * full["step_seconds"]

    status, printed = run(f"train {keys} data.path={chat_shards} --dry-run --nproc 8 --gpu h100")
    assert status == (0 if short["fits"] else 1) and "bf16 on cuda" in printed and "holds no weights yet" in printed
    assert f"needs {short['peak_gib']:.2f} GiB" in printed and re.search(r"and 9 steps [\d.]+ \(.*\) hours", printed)
    status, printed = run(f"train {keys} data.path={chat_shards} --dry-run --nproc 8 --gpu a100-40gb")
    assert status == 1 and "DOES NOT FIT into 38.8" in printed and "megatron-patch plan" in printed
    assert "\n1: parallel." in printed
    assert "THIS MACHINE'S CPU" in run(f"train {keys} data.path={chat_shards} --dry-run")[1]


def test_the_recipe_keeps_the_users_keys_and_works_from_elsewhere(run, noisy_models, tmp_path, monkeypatch):
    (tmp_path / "model").symlink_to(noisy_models("qwen2_vl"))
    write_annotations(tmp_path / "rows", rows=8)
    (tmp_path / "nothing.py").write_text("")
    (tmp_path / "own.yaml").write_text(
        "optimizer: {rates: {tower: 2e-6}}\ndata: {system: 'no', workers: 0}\nrun: {dir: run}"
    )
    given = ["own.yaml", "model.path=model", "data.path=rows/rows.jsonl#6", "train.steps=2", "parallel.pipeline=2"]
    asked = "plan", *given, "--gpus 2 --gpu h100 --plugin nothing.py --out far/plan.yaml"
    status, printed = run(*asked)
    assert status == 0 and f"train far/plan.yaml --plugin {tmp_path}/nothing.py --nproc 2" in printed
    assert "for shards" in printed and not (tmp_path / "run").exists()
    written = (tmp_path / "far/plan.yaml").read_bytes()
    assert "already exists" in run(*asked)[0] and run(*asked, "--overwrite")[0] == 0
    assert (tmp_path / "far/plan.yaml").read_bytes() == written

    monkeypatch.chdir(tmp_path / "far")
    before, after = parse_config([str(tmp_path / "own.yaml"), *given[1:]]).flat(), parse_config(["plan.yaml"]).flat()
    paths = {key: f"{tmp_path}/{before[key]}" for key in ("model.path", "data.path", "run.dir")}
    assert after == before | paths | {key: after[key] for key in ("parallel.stage_layers", "train.micro_batch_size")}
    assert "Would start" in api.dry_run(["plan.yaml"], 2)


def test_listed_layouts_train_from_their_recipes_to_the_same_loss(noisy_models, chat_shards, tmp_path):
    model, losses = noisy_models("qwen2_vl"), []
    for number, fixed in enumerate(["parallel.tensor=2", "parallel.pipeline=2 parallel.virtual_pipeline=2"]):
        settings = run_settings(model, chat_shards, tmp_path / str(number), f"train.steps=1 {fixed}")
        plan = api.plan_command(settings, 2, "H100", recipe := tmp_path / f"{number}.yaml", False)
        api.train_command([str(recipe)], 2, export=False)
        stored = parse_config([str(tmp_path / f"{number}/config.yaml")])
        assert {key: stored[key] for key in plan.layouts[0]["keys"]} == plan.layouts[0]["keys"]
        losses.append(read_metrics(tmp_path / str(number))[0]["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)

    checkpoint = sum(file.stat().st_size for file in (tmp_path / "1").glob("checkpoints/*/*.distcp"))
    stated = float(re.search(r"checkpoint\(s\) of ([\d.]+) MB", str(plan))[1])
    assert stated * 1e6 == pytest.approx(checkpoint, rel=0.25)


def plain_gib(settings):
    alone = [f"parallel.{kind}=1" for kind in ("tensor", "pipeline", "context")]
    return api.plan_command([*settings, *alone], 2, "H100", None, False).layouts[0]["peak_gib"]


def test_train_plans_where_plain_data_parallelism_would_not_fit(noisy_models, chat_shards, tmp_path):
    model, run = noisy_models("qwen2_vl"), tmp_path / "run"
    keys = "train.recompute=full train.steps=1 train.global_batch_size=4 train.micro_batch_size=1"
    plain = run_settings(model, chat_shards, run, keys)
    gib = plain_gib(plain)
    assert "chose" not in api.dry_run([*plain, f"runtime.memory_gib={1.01 * gib}"], 2)
    tight = [*plain, f"runtime.memory_gib={0.97 * gib}"]
    assert "chose" not in api.dry_run([*tight, "parallel.tensor=1"], 2)
    choice = re.search("Data parallelism alone would not fit .*, so the plan chose: parallel.*", api.dry_run(tight, 2))[
        0
    ]

    api.train_command(tight, 2, export=False)
    assert choice in (run / "train.log").read_text()
    chosen = read_request([str(run)], 2)
    assert chosen.planned_for == 2 and chosen.config.parallel.replica_size == 2
    further = [str(run), "train.steps=2"]
    kept = api.dry_run([*further, "runtime.memory_gib=100"])
    assert "DP1" in kept and "2 rank(s)" in kept and "chose" not in kept
    assert "TP1 x PP1 x CP1 x DP4" in api.dry_run([*further, "runtime.memory_gib=100"], 4)
    assert "chose" in api.dry_run([*further, f"runtime.memory_gib={0.8 * gib}"], 4)

    shutil.copytree(run, early := tmp_path / "early", ignore=shutil.ignore_patterns("step_*"))
    api.plan_command([str(early)], 2, "H100", out := tmp_path / "again.yaml", False)
    assert parse_config([str(out)]).data == chosen.config.data  # though it failed before its first checkpoint

    recipe = yaml.safe_load((run / "config.yaml").read_text())
    recipe["parallel"] |= {"tensor": 1, "pipeline": 1, "context": 2, "stage_layers": None, "virtual_pipeline": 1}
    (run / "config.yaml").write_text(yaml.safe_dump(recipe))
    assert "CP2 x DP2" in api.dry_run(further, 4)  # the user's now


def test_a_task_with_a_model_of_its_own_is_planned_within_its_limits(tmp_path):
    keys = f"model.path={building.captioner()} data.path={building.shards()} run.dir={tmp_path} {building.BASE}"
    plan = api.plan_command([*keys.split(), "train.global_batch_size=2"], 4, "H100", None, False)
    assert len(plan.layouts) > 1 and {each["keys"]["parallel.context"] for each in plan.layouts} == {1}


def test_each_image_of_a_recomputed_region_batch_counts_for_its_encoder():
    def kept(images):
        config = parse_config([f"model.path={building.captioner()}", f"train.micro_batch_size={images}"])
        return make_task(open_start(config), config).dearest_micro_batch().kept_values

    heads, patches = 2, 16
    assert kept(2) - kept(1) > heads * patches**2


def test_the_measured_peak_stands_beside_the_estimate(monkeypatch):
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: (dist.get_rank() + 5) * 2**30)

    def describe():
        return describe_peak(
            SimpleNamespace(estimated_peak=7 * 2**30, groups=SimpleNamespace(everyone=dist.group.WORLD))
        )

    assert re.search(r"took 6.0 GiB.* was 7.0", run_ranks(Launch("cpu", 2, False), describe))


@pytest.mark.slow
def test_a_run_that_chose_its_layout_goes_on_alike_on_other_ranks(noisy_models, chat_shards, tmp_path):
    model, run = noisy_models("qwen2_vl"), tmp_path / "run"
    keys = "train.global_batch_size=4 train.micro_batch_size=1 optimizer.schedule=constant optimizer.warmup_steps=0"
    plain = run_settings(model, chat_shards, run, f"{keys} train.recompute=full train.steps=1")
    gib = plain_gib(plain)
    api.train_command([*plain, f"runtime.memory_gib={0.97 * gib}"], 2, export=False)
    api.train_command([str(run), "train.steps=2"], export=False)
    api.train_command([str(run), "train.steps=3", f"runtime.memory_gib={0.8 * gib}"], 4, export=False)
    first, second, third = (each["own_layout"] for each in json.loads((run / "run.json").read_text())["starts"])
    assert first == second and third["ranks"] == 4 and (run / "train.log").read_text().count("the plan chose") == 2
    expected = train(model, chat_shards, tmp_path / "alone", f"{keys} train.steps=3")
    assert [line["loss"] for line in read_metrics(run)] == pytest.approx([line["loss"] for line in expected], rel=1e-5)
