import pytest
import yaml

from megatron_patch import UserError
from megatron_patch.config.parse import parse_config
from tests.support import ROOT

RECIPE = "model:\n  path: my model\n  freeze: [tower]\ntrain:\n  epochs: 2\n  precision: bf16\noptimizer:\n  lr: 1e-4\n"


def parse_text(tmp_path, text, *overrides, encoding="utf-8"):
    (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
    return parse_config([str(tmp_path / "recipe.yaml"), *overrides])


def test_arguments_override_the_recipe(tmp_path):
    config = parse_text(tmp_path, RECIPE, "train.steps=7", "parallel.sequence=true", "parallel.stage_layers=[1, 3]")
    assert (config.model.path, config.model.freeze, config.optimizer.lr) == ("my model", ["tower"], 1e-4)
    assert (config.train.steps, config.train.epochs) == (7, None)
    assert (config.parallel.sequence, config.parallel.stage_layers) == (True, [1, 3])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RECIPE, "utf-8-sig"),
        (RECIPE, "utf-16"),
        (RECIPE.replace("\n", "\r\n\r\n"), "utf-8"),
        (RECIPE.replace("bf16", "BF16").replace("tower", "Tower").replace("lr:", "LR:"), "utf-8"),
        (RECIPE.replace("optimizer:\n  lr", "optimizer.lr") + "run:\n  # dir: elsewhere\n", "utf-8"),
        (RECIPE.replace(" [tower]", "\n    - tower").replace("1e-4", "'0.0001'"), "utf-8"),
    ],
)
def test_a_recipe_as_people_save_it(tmp_path, text, encoding):
    assert parse_text(tmp_path, text, encoding=encoding) == parse_text(tmp_path, RECIPE)


@pytest.mark.parametrize("path", ["runs/lr=1e-5, été", "007", "${oc.env:HOME}", "[a]", "none", "true"])
def test_a_path_stays_as_typed_also_through_the_saved_config(tmp_path, path):
    config = parse_config([f"run.dir={path}"])
    assert config.run.dir == path
    assert parse_text(tmp_path, yaml.safe_dump(config.nested())) == config


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("optimizer.lrr=1", "Unknown key optimizer.lrr. Did you mean optimizer.lr?"),
        ("paralel.tensor=2", "Did you mean parallel.tensor?"),
        ("train.lr=1", "Did you mean optimizer.lr?"),
        ("train.steps=ten", "train.steps=ten is not valid"),
        ("data.decode=rough", "'exact' or 'fast'"),
        ("data.max_skipped=2", "less than or equal to 1"),
        ("train.steps=0", "greater than or equal to 1"),
        ("optimizer.lr=nan", "finite"),
        ("train.precision=fp16", "'bf16' or 'fp32'"),
        ("optimizer.rates=1e-5", "one entry at a time"),
        ("optimizer.rates.tower=fast", "optimizer.rates.tower=fast is not valid"),
        ("model.vision=facebook/dinov2-small", "both model.vision and model.language"),
        ("run.dir=", "run.dir is empty"),
        ("run.keep=0", "greater than or equal to 1, or it should be 'all'"),
        ("optimizer.warmup_steps=1.5", "less than 1"),
        ("optimizer.decay_steps=5", "no effect without optimizer.schedule=wsd"),
        (f"train.steps={10**18}", "less than or equal"),
        ("train.epochs=1e308", "less than or equal"),
        (f"runtime.timeout_minutes={10**13}", "less than or equal"),
        ("runtime.peak_tflops=1e-320", "greater than or equal"),
        (f"lora.rank={10**9}", "less than or equal"),
        ("missing.yaml", "Cannot read the recipe missing.yaml"),
    ],
)
def test_a_bad_argument_is_explained(argument, message):
    with pytest.raises(UserError) as raised:
        parse_config([argument])
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECIPE + "train:\n  epochs: 3\n", "line 10: train.epochs is set twice"),
        (
            RECIPE + "  weightdecay: 0\n",
            "line 9: Unknown key optimizer.weightdecay. Did you mean optimizer.weight_decay",
        ),
        (RECIPE.replace("bf16", "[bf16]"), "line 6: train.precision"),
        (RECIPE.replace("  lr", "\tlr"), "not valid YAML"),
        ("train.steps=3\n", "must hold sections of keys"),
    ],
)
def test_a_bad_recipe_is_explained(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        parse_text(tmp_path, text)


def test_rates_and_tokens_mean_the_same_in_arguments_a_recipe_and_the_saved_config(tmp_path):
    config = parse_config(
        ["optimizer.rates.Tower=2e-6", "optimizer.rates.layers.0=0", 'model.new_tokens=[[LOC],"a,b"]']
    )
    assert config.optimizer.rates == {"tower": 2e-6, "layers.0": 0} and config.model.new_tokens == ["[LOC]", "a,b"]
    recipe = "optimizer:\n  rates:\n    tower: 2e-6\n    layers.0: 0\nmodel:\n  new_tokens: ['[LOC]', 'a,b']\n"
    assert parse_text(tmp_path, recipe) == parse_text(tmp_path, yaml.safe_dump(config.nested())) == config
    assert parse_text(tmp_path, recipe, "optimizer.rates.tower=null").optimizer.rates == {"layers.0": 0}


@pytest.mark.parametrize(
    "recipe", sorted(ROOT.glob("examples/*/*.yaml")), ids=lambda path: path.parent.name + path.stem
)
def test_each_example_recipe_parses_and_one_named_for_a_size_has_that_model(recipe):
    config = parse_config([str(recipe)])
    assert config != parse_config([])
    if recipe.stem.removesuffix("b").isdecimal():
        assert f"-{recipe.stem.upper()}-" in f"{config.model.path}-"


def test_a_key_without_a_plain_space_after_its_colon_is_explained(tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("model:\n  path:\u00a0folder\n", encoding="utf-8")
    with pytest.raises(UserError, match=r"line 2: .* plain space after its colon"):
        parse_config([str(recipe)])
