"""Qwen3.5's loss, logits and every gradient against transformers, one sample at a time, on real ranks."""

import functools
import shutil

import pytest
import torch
import transformers

from megatron_patch import UserError, api
from megatron_patch.config.parse import parse_config
from megatron_patch.demo.tiny import write_tiny_model
from megatron_patch.models.common.attention import Segments
from megatron_patch.models.common.delta_rule import TorchKernels
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.common.sequence import rank_share
from megatron_patch.models.common.stack import build_norm
from megatron_patch.models.conversion import huggingface_tensors
from megatron_patch.models.family import family_of
from megatron_patch.models.locate import locate
from megatron_patch.models.source import first_layers, read_model
from megatron_patch.models.start import open_start
from megatron_patch.models.weights import check_names
from megatron_patch.runtime.groups import init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.training.engine import Engine
from megatron_patch.verification.rows import probe_samples
from tests.support import read_tensors
from tests.verification.test_parity import TP2_SP, compare_packs_with_single_samples, verify

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
DENSE, MIXTURE = "qwen3_5", "qwen3_5_moe"
CP2, PP2, EP2 = "parallel.context=2", "parallel.pipeline=2", "parallel.expert=2"


@pytest.mark.parametrize(
    ("family", "settings", "nproc"),
    [
        (DENSE, "", 1),
        (DENSE, TP2_SP, 2),
        (DENSE, "parallel.tensor=4", 4),  # with 2 key-value heads
        (DENSE, PP2, 2),
        (DENSE, f"{TP2_SP} {CP2} train.recompute=full", 4),
        (MIXTURE, f"{EP2} parallel.tensor=2", 2),
        (DENSE, CP2, 2),
        slow(DENSE, "parallel.context=4 train.recompute=selective", 4),
        slow(DENSE, "parallel.tensor=4 parallel.sequence=true", 4),
        slow(DENSE, f"parallel.tensor=2 {CP2} parallel.overlap=true", 4),
        slow(DENSE, f"{PP2} parallel.virtual_pipeline=2 parallel.overlap=true", 4),
        slow(MIXTURE, "", 1),
        (MIXTURE, EP2, 2),
        slow(MIXTURE, f"{EP2} {PP2} train.recompute=full", 4),
        slow(MIXTURE, f"parallel.expert=4 parallel.tensor=2 {CP2} parallel.overlap=true train.recompute=selective", 4),
    ],
)
def test_packs_match_transformers_on_single_samples(noisy_models, family, settings, nproc):
    model = noisy_models(family)
    job = functools.partial(compare_packs_with_single_samples, parse_config([f"model.path={model}", *settings.split()]))
    errors = run_ranks(Launch("cpu", nproc, False), job)
    assert errors.gradients.keys() == set(parameter_shapes(model))
    assert errors.worst < 1e-5, errors


def parameter_shapes(model):
    with torch.device("meta"):
        built = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(model))
    return {name: tuple(value.shape) for name, value in built.named_parameters()}


@pytest.mark.slow
def test_other_shapes_match(noisy_models):
    """As in the 0.8B model, a tied head and a value head for each key head; and DeltaNet last, where rows are cut."""
    keys = {"tie_word_embeddings": True, "linear_num_value_heads": 4, "attention_bias": True}
    model = noisy_models(DENSE, **keys, layer_types=("full_attention", "linear_attention") * 2)
    assert verify(model, f"{TP2_SP} {PP2}", 4).errors.worst < 1e-5


def test_verify_passes_with_the_released_eps_and_decay_rates(tmp_path):
    model = write_tiny_model(tmp_path, DENSE, num_hidden_layers=5)
    assert max(value.max() for name, value in read_tensors(model).items() if "A_log" in name) > 2.5
    verdict = verify(model, "", 1, layers=1)
    assert verdict.passed and len(verdict.comparisons) == 1 and verdict.comparisons[0].rounding is None, str(verdict)
    kept = " ".join(verdict.errors.gradients)
    assert "layers.0.linear_attn" in kept and "layers.3.self_attn" in kept
    assert "layers.4." not in kept and "blocks.1." not in kept


@pytest.mark.parametrize("kernel", ["recur", "convolve"])
def test_verify_fails_when_state_is_carried_across_samples(noisy_models, monkeypatch, kernel):
    def as_one_sample(kernels, *arguments, right=getattr(TorchKernels, kernel)):  # noqa: B008
        return right(kernels, *arguments[:-1], Segments([len(arguments[0])], arguments[0].device))

    monkeypatch.setattr(TorchKernels, kernel, as_one_sample)
    verdict = api.verify(parse_config([f"model.path={noisy_models(DENSE)}", "runtime.device=cpu"]), 1)
    assert not verdict.passed and verdict.errors.worst > 0.01


def test_the_reference_keeps_to_torch_where_flash_linear_attention_is_installed(noisy_models, monkeypatch):
    module = transformers.models.qwen3_5.modeling_qwen3_5
    for name in ("torch_chunk_gated_delta_rule", "causal_conv1d_fn"):
        taken_over = functools.wraps(getattr(module, name))(lambda *_, **__: pytest.fail("it left torch"))
        monkeypatch.setattr(module, name, taken_over)
    model = transformers.AutoModelForImageTextToText.from_pretrained(noisy_models(DENSE))
    with family_of(noisy_models(DENSE)).as_reference(model):
        assert model(torch.arange(5)[None]).logits.dtype == torch.float32


def losses_with_another_second_sample(config):
    everyone, source = long_timeout_group(), open_start(config)
    task = ChatTask(source, config)
    groups = init_groups(plan_layout(config, source.architecture, "cpu", everyone.size()), everyone)
    (model,) = Engine.for_evaluation(task, groups).stages
    encoder = task.encoder(training=False)
    first, second, third, fourth = (sample for sample in probe_samples(encoder, 10) if not sample.visuals)
    results = []
    for samples in ([first, second, third], [first, fourth, third]):
        run = encoder.collate([encoder.pack_selected_samples(samples)]).run
        share = rank_share(run, groups)
        with torch.no_grad():
            results.append(torch.zeros(3).index_add(0, share.label_samples, model(share, [])))
    return torch.stack(results).tolist()


@pytest.mark.parametrize("family", [DENSE, slow(MIXTURE)])
def test_changing_one_sample_of_a_pack_changes_no_others_loss(noisy_models, family):
    job = functools.partial(losses_with_another_second_sample, parse_config([f"model.path={noisy_models(family)}"]))
    before, after = run_ranks(Launch("cpu", 1, False), job)
    assert after[::2] == pytest.approx(before[::2], rel=1e-6) and after[1] != pytest.approx(before[1], rel=1e-2)


def test_transformers_is_never_given_a_pack(noisy_models):
    encoder = ChatTask(read_model(locate(str(noisy_models(DENSE)), weights=True)), parse_config([])).encoder(False)
    with pytest.raises(UserError, match="carry their state"):
        encoder.batch([encoder.pack_selected_samples(probe_samples(encoder, 2))]).to_transformers()


def test_a_norm_in_bf16_keeps_a_weight_that_is_small_beside_one():
    settings = {"normalization": "RMSNorm", "layernorm_zero_centered_gamma": True, "params_dtype": torch.bfloat16}
    norm = build_norm(type("Config", (), settings | {"sequence_parallel": False}), 64, 1e-6)
    hidden = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0)).bfloat16()

    def gain(weight):
        torch.nn.init.constant_(norm.weight, weight)
        return norm(hidden).float().abs().mean().item()

    assert gain(0.01) / gain(0) == pytest.approx(1.01, abs=1e-3)  # 1 + 0.01 is 1.0078 in bf16


def test_a_random_model_starts_with_gains_of_one_and_heads_that_remember(noisy_models):
    tensors = dict(huggingface_tensors(read_model(locate(str(noisy_models(DENSE)), weights=False), random_seed=0)))
    fresh = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.from_pretrained(noisy_models(DENSE))
    )
    for name, value in fresh.named_parameters():
        if "norm" in name:
            assert torch.equal(tensors[name], value), name
    layer = "model.language_model.layers.0.linear_attn"
    rates = tensors[f"{layer}.A_log"].exp() * torch.nn.functional.softplus(tensors[f"{layer}.dt_bias"])
    assert 1e-3 < rates.min() < 0.1 and rates.max() < 1.6 and len(rates.unique()) == 8


@pytest.mark.parametrize(
    ("name", "active"),
    [("Qwen3.5-0.8B", 0.5), ("Qwen3.5-27B", 24.5), ("Qwen3.5-35B-A3B", 2.5), ("Qwen3.6-35B-A3B", 2.5)],
)
def test_the_released_configs_map_every_tensor_of_transformers(fixtures, name, active):
    folder = fixtures / "models" / name
    source, expected = read_model(locate(str(folder), weights=False), random_seed=0), parameter_shapes(folder)
    decoder, text = source.architecture.decoder, source.config.text_config
    assert check_names(expected, source.mapping, decoder.tied, folder) == expected
    rotary = transformers.models.qwen3_5.modeling_qwen3_5.Qwen3_5TextRotaryEmbedding(text)
    assert decoder.rope_axes == tuple(rotary.recomposition_frequencies(torch.arange(3)[:, None].repeat(1, 32))[:32])
    assert round(sum(decoder.layer_weights) / 1e9, 1) == active
    assert [flops > 0 for flops in decoder.layer_pair_flops] == [kind == "full_attention" for kind in text.layer_types]
    assert [first_layers(source, layers).architecture.decoder.layers for layers in (1, 6)] == [4, 6]


@pytest.mark.parametrize("family", [DENSE, MIXTURE])
def test_each_layer_counts_the_matrices_that_a_token_meets(noisy_models, family):
    source = read_model(locate(str(noisy_models(family)), weights=True))
    sizes = {
        name: torch.Size(shape).numel() for name, shape in parameter_shapes(noisy_models(family)).items() if shape[1:]
    }
    for layer, recurrence in ((0, 3 * 8 * 16 * 12), (3, 0)):
        own = sum(
            size / (4 if ".experts." in name else 1) for name, size in sizes.items() if f"layers.{layer}." in name
        )
        assert source.architecture.decoder.layer_weights[layer] == own + recurrence


def test_the_stage_with_attention_gets_fewer_layers_when_samples_are_long(noisy_models):
    model = noisy_models(DENSE)
    config = transformers.AutoConfig.from_pretrained(model)
    config.text_config.num_hidden_layers = 8
    config.text_config.layer_types = ["linear_attention"] * 6 + ["full_attention"] * 2
    architecture = family_of(model).read_architecture(config)
    keys = [parse_config([PP2, f"data.seq_length={length}"]) for length in (16, 65536)]
    short, long = (plan_layout(each, architecture, "cpu", 2).stage_layers for each in keys)
    assert short[1] >= 4 and long[1] <= 2


@pytest.mark.parametrize("settings", [f"parallel.tensor=4 {CP2}", "parallel.context=3"])
def test_ranks_that_do_not_divide_the_key_heads_are_refused(noisy_models, settings):
    architecture = read_model(locate(str(noisy_models(DENSE)), weights=True)).architecture
    with pytest.raises(UserError, match=r"does not divide the 4 key heads.*product one of: 1, 2, 4\."):
        plan_layout(parse_config(settings.split()), architecture, "cpu", 24)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("layer_types", ["chunked_attention"] * 4, "chunked_attention"),
        ("linear_num_value_heads", 6, "6 value heads for 4"),
        ("output_gate_type", "sigmoid", "output_gate_type=sigmoid"),
        ("num_experts_per_tok", 9, "9 of 8 experts"),
    ],
)
def test_a_config_that_asks_for_more_is_refused(noisy_models, key, value, named):
    config = transformers.AutoConfig.from_pretrained(noisy_models(MIXTURE))
    setattr(config.text_config, key, value)
    with pytest.raises(UserError, match=named):
        family_of(noisy_models(MIXTURE)).read_architecture(config)


def test_a_folder_without_the_one_file_that_its_tokenizer_reads_is_refused(noisy_models, tmp_path):
    model = shutil.copytree(noisy_models(DENSE), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.json"))
    with pytest.raises(UserError, match="tokenizer"):
        family_of(model).inputs(model, parse_config([]).data)
