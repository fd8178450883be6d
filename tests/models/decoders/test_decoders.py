"""Each language model and each rotary scaling against its class in transformers, on real ranks."""

import copy
import functools
import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from transformers import AutoConfig, AutoModelForCausalLM

from megatron_patch import UserError
from megatron_patch.checkpoint.distributed import cut, placements, read_whole
from megatron_patch.config.parse import parse_config
from megatron_patch.models.assembly import Supplied
from megatron_patch.models.common.architecture import Architecture
from megatron_patch.models.common.decoder import Decoder
from megatron_patch.models.common.labels import TokenRun
from megatron_patch.models.common.mapping import Mapping
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.common.sequence import rank_share
from megatron_patch.models.decoders import DECODERS, decoder_for, llama_keys
from megatron_patch.models.locate import locate
from megatron_patch.models.source import read_model
from megatron_patch.models.weights import StoredWeights
from megatron_patch.runtime.groups import from_all_ranks, init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks

VOCAB, ORIGINAL = 45, 16
LENGTHS = [5, ORIGINAL, ORIGINAL + 1, 27]  # rising, since transformers' dynamic scaling remembers the longest so far
TOKENS = {"vocab_size": VOCAB, "pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2}
SIZES = TOKENS | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": ORIGINAL,
    "rope_theta": 50.0,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0}
LONG = {"type": "su", "short_factor": [1.0, 1.1, 1.3, 1.5], "long_factor": [1.2, 2.0, 4.0, 7.0]}
PHI3 = SIZES | {"model_type": "phi3", "max_position_embeddings": 64, "original_max_position_embeddings": ORIGINAL}
LLAMA = SIZES | {"model_type": "llama"}
YARN = {"factor": 4.0, "original_max_position_embeddings": ORIGINAL}
CASES = {
    "qwen2": SIZES | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": SIZES | {"model_type": "qwen3", "head_dim": 12, "attention_bias": True},
    "qwen3, one key-value head": SIZES | {"model_type": "qwen3", "head_dim": 12, "num_key_value_heads": 1},
    "llama, linear": LLAMA | {"attention_bias": True, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama, llama3": LLAMA
    | {"mlp_bias": True, "max_position_embeddings": 64}
    | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": ORIGINAL}},
    "qwen2, yarn": SIZES | {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0}},
    "qwen3, yarn": SIZES
    | {"model_type": "qwen3", "head_dim": 12, "max_position_embeddings": 64}
    | {"rope_parameters": YARN | {"rope_type": "yarn", "beta_fast": 2, "beta_slow": 0.25, "truncate": False}},
    "llama, yarn": LLAMA | {"rope_scaling": YARN | {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5}},
    "internlm2, yarn": SIZES
    | {"model_type": "internlm2", "rope_scaling": YARN | {"type": "yarn", "attention_factor": 1.3}},
    "internlm2, dynamic": SIZES | {"model_type": "internlm2", "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "phi3, long": PHI3 | {"rope_scaling": LONG, "sliding_window": max(LENGTHS)},
    "phi3, partial": PHI3 | {"partial_rotary_factor": 0.5},
    "gpt2": TOKENS | {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": max(LENGTHS)},
}
SAMPLES = torch.randint(VOCAB, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0)).split(LENGTHS)


def transformers_config(keys):
    keys = llama_keys(keys) if keys["model_type"] == "internlm2" else copy.deepcopy(keys)
    return AutoConfig.for_model(**keys)


def read_shape(keys):
    config = transformers_config(keys)
    own = keys if keys["model_type"] == "internlm2" else config
    return DECODERS[keys["model_type"]].read_shape(own, tied=config.tie_word_embeddings)


def as_internlm2(tensors):
    """The way back of InternLM2's published conversion to Llama."""
    result = {}
    words = {"embed_tokens": "tok_embeddings", "lm_head": "output", "input_layernorm": "attention_norm"}
    words |= {"post_attention_layernorm": "ffn_norm", "self_attn": "attention", "o_proj": "wo", "q_proj": "wqkv"}
    words |= {"mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    for name, value in tensors.items():
        if "q_proj" in name:
            groups = [tensors[name.replace("q_proj", f"{part}_proj")].unflatten(0, (2, -1)) for part in "qkv"]
            value = torch.cat(groups, dim=1).flatten(0, 1)
        if "k_proj" not in name and "v_proj" not in name:
            result[".".join(words.get(word, word) for word in name.split("."))] = value
    return result


@functools.cache
def reference(case):
    """Weights, gradients and logits, from one sample at a time."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(transformers_config(CASES[case])).eval()
    for parameter in model.parameters():
        parameter.data += (0.2 if parameter.ndim == 1 else 0.1) * torch.randn_like(parameter)
    logits = torch.cat([model(tokens[None], use_cache=False).logits[0] for tokens in SAMPLES])
    F.cross_entropy(logits, torch.cat(SAMPLES).flip(0), reduction="sum").backward()
    named = as_internlm2 if CASES[case]["model_type"] == "internlm2" else dict
    weights, gradients = (
        named({n: getattr(p, part) for n, p in model.named_parameters()}) for part in ("data", "grad")
    )
    return weights, gradients, logits.detach()


def stored(case, tensors):
    decoder = DECODERS[CASES[case]["model_type"]]
    mapping = Mapping(list(decoder.rules(read_shape(CASES[case]))), decoder.embedding, str, head=decoder.head)
    return mapping.rules, StoredWeights(mapping, Supplied(tensors))


def errors_on_rank(case, groups):
    weights, gradients, logits = reference(case)
    decoder, shape = DECODERS[CASES[case]["model_type"]], read_shape(CASES[case])
    stage = Decoder(shape, groups, 0)
    wrapped = DistributedDataParallel(stage.config, DistributedDataParallelConfig(), stage)
    placed = placements([stage], groups.megatron.dp_cp)
    stored(case, weights)[1].fill([block for blocks in placed.values() for block in blocks])
    tokens, positions = torch.cat(SAMPLES), torch.cat([torch.arange(length) for length in LENGTHS])
    share = rank_share(TokenRun(LENGTHS, tokens, tokens.flip(0), positions[None], torch.full_like(tokens, -1)), groups)
    hidden = stage.transform(stage.embed(share.tokens), share)
    stage.token_losses(hidden, share).sum().backward()
    finalize_model_grads([wrapped], torch.ones((), dtype=torch.int), groups.megatron)
    ours = stage.whole(hidden)[share.labelled_among_read] @ weights[decoder.embedding if shape.tied else decoder.head].T
    errors = {"logits": ((ours - logits[share.label_order]).abs().max() / logits.abs().max()).item()}
    rules, expected = stored(case, gradients)
    for parameter, blocks in placed.items():
        whole = read_whole(expected.fill, blocks[0].key, blocks[0].global_shape)
        for block in cut(
            blocks, 0, parameter.main_grad.view(-1) * groups.layout.context
        ):  # it divided by the 1 of each
            region = tuple(slice(at, at + size) for at, size in zip(block.global_offset, block.data.shape, strict=True))
            error = ((block.data - whole[region]).abs().max() / whole.abs().max()).item()
            errors[block.key] = max(error, errors.get(block.key, 0))
    assert errors.keys() == {"logits", *(rule.key for rule in rules)}
    return errors


@pytest.fixture(scope="module")
def tower(noisy_models):
    """A layout is planned for a whole model."""
    return read_model(locate(str(noisy_models("qwen3_vl")), weights=True)).architecture.tower


def on_ranks(settings, nproc, tower, work):
    def job():
        architecture = Architecture(read_shape(LLAMA), tower)
        everyone = long_timeout_group()
        groups = init_groups(plan_layout(parse_config(settings.split()), architecture, "cpu", nproc), everyone)
        return from_all_ranks(everyone, work(groups))

    return run_ranks(Launch("cpu", nproc, False), job)


@pytest.mark.parametrize(
    ("settings", "nproc"),
    [
        ("", 1),
        ("parallel.tensor=2 train.recompute=selective", 2),
        ("parallel.tensor=2 parallel.sequence=true train.recompute=full", 2),
        ("parallel.context=2", 2),
    ],
)
def test_logits_and_gradients_of_packed_samples_match(tower, settings, nproc):
    for case in CASES:
        reference(case)  # before the ranks are forked
    for errors in on_ranks(settings, nproc, tower, lambda groups: {c: errors_on_rank(c, groups) for c in CASES}):
        worst = {case: max(each.values()) for case, each in errors.items()}
        assert all(error < 1e-5 for each in errors.values() for error in each.values()), worst


@pytest.mark.parametrize("case", CASES)
def test_the_rules_give_back_every_tensor(case):
    weights = reference(case)[0]
    rules, source = stored(case, weights)
    back = {n: t for rule in rules for n, t in rule.split(read_whole(source.fill, rule.key, rule.shape)).items()}
    assert back.keys() == weights.keys()
    assert all(torch.equal(back[name], value) for name, value in weights.items())


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (LLAMA | {"rope_scaling": {"rope_type": "yarn", "factor": 0.0}}, "no usable frequencies"),
        (LLAMA | {"rope_scaling": {"rope_type": "yarn", "factor": "4"}}, "no usable frequencies"),
        (CASES["internlm2, dynamic"] | {"rope_scaling": {"type": "spiral", "factor": 2.0}}, "type spiral"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        (LLAMA | {"hidden_act": "relu"}, "hidden_act=relu"),
        (CASES["qwen3"] | {"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        (PHI3 | {"resid_pdrop": 0.1}, "resid_pdrop=0.1"),
        (CASES["gpt2"] | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(keys, named):
    with pytest.raises(UserError, match=named):
        read_shape(keys)


def test_samples_must_fit_a_sliding_window_and_a_position_table(tower):
    with pytest.raises(UserError, match=r"sliding_window=27.*data.seq_length to at most 27"):
        plan_layout(parse_config([]), Architecture(read_shape(CASES["phi3, long"]), tower), "cpu", 1)

    def too_long(groups):
        tokens = torch.arange(9)
        share = rank_share(TokenRun([9], tokens, tokens, tokens[None], tokens * 0 - 1), groups)
        Decoder(replace(read_shape(CASES["gpt2"]), learned_positions=8), groups, 0).transform(None, share)

    with pytest.raises(UserError, match="9 tokens, but the language model takes at most 8"):
        on_ranks("", 1, tower, too_long)


def test_names_of_older_releases_and_unknown_models():
    names = ["h.0.attn.c_attn.bias", "h.0.attn.bias", "transformer.wpe.weight", "lm_head.weight"]
    assert [DECODERS["gpt2"].name_in_rules(name) for name in names] == [f"transformer.{names[0]}", None, *names[2:]]
    with pytest.raises(UserError, match=r"model_type mamba\. Supported: qwen2"):
        decoder_for("mamba")


@pytest.mark.parametrize(("size", "kind"), [("1B", "default"), ("2B", "dynamic"), ("4B", "longrope")])
def test_the_language_models_of_internvl2_have_the_tensors_of_their_classes(fixtures, size, kind):
    keys = json.loads((fixtures / f"models/InternVL2-{size}/config.json").read_text())["llm_config"]
    keys |= {"num_hidden_layers": 1}
    shape = read_shape(keys)
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(
            transformers_config(keys), attn_implementation="eager"
        ).num_parameters()
    rules = DECODERS[keys["model_type"]].rules(shape)
    assert sum(torch.Size(size).numel() for rule in rules for size in rule.sources.values()) == expected
    assert shape.rope_scaling.kind == kind
