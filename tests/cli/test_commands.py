import pytest

from megatron_patch.cli.main import main
from megatron_patch.models.weights import StoredWeights
from tests.support import run_python, run_settings


def run(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    return stopped.value.code


def test_help_imports_nothing_heavy():
    result = run_python("-X", "importtime", "-m", "megatron_patch", "train", "--help")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "transformers", "megatron", "numpy"}
    assert "global_batch_size=8" in result.stdout


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("optimiser.lr=1", "Did you mean optimizer.lr?"),
        ("parallel.tensor=3", "parallel.tensor=3 does not divide the decoder's 4 attention heads"),
        ("parallel.tensor=2 --nproc 3", "does not divide the number of ranks, 3"),
        ("parallel.pipeline=5", "4 layers do not divide over 5 pipeline stages"),
        ("parallel.pipeline=2 parallel.stage_layers=[1,1]", "add up to 4"),
        ("train.micro_batch_size=3", "does not divide train.global_batch_size=8"),
        ("data.val_fraction=0.1", "splits of its own"),
        ("data.path={tmp}/absent.json", "absent.json does not exist"),
        ("data.path={tmp}/empty.json", "empty.json"),
        ("model.path={tmp}/absent", "absent does not exist"),
        ("model.path={tmp}", "has no config.json"),
        ("runtime.device=cuda", "sees no GPU"),
    ],
)
def test_a_mistake_gives_one_message_before_any_weights_load(
    noisy_models, chat_shards, tmp_path, monkeypatch, capfd, settings, message
):
    monkeypatch.setattr(StoredWeights, "read", lambda *_: pytest.fail("weights were read"))
    (tmp_path / "empty.json").write_text("[]")
    model = noisy_models("qwen2_vl")
    capfd.readouterr()
    shown = run("train", *run_settings(model, chat_shards, tmp_path / "run", settings.format(tmp=tmp_path)))
    assert shown.startswith("error: ") and message in shown and "\n" not in shown
    assert "Traceback" not in capfd.readouterr().err


def test_verify_exits_with_its_verdict(noisy_models, capfd):
    model = noisy_models("qwen2_vl")
    assert run("verify", model, "--nproc", 2, "--layers", 2, "parallel.tensor=2") == 0
    assert "PASS" in capfd.readouterr().out
    assert run("verify", model, "--layers", 1, "--tolerance", 1e-9) == 1
    assert "FAIL" in capfd.readouterr().out
