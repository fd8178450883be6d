"""A decoder whose layers differ from each other."""

import copy
import functools
from dataclasses import dataclass, replace

import pytest
import transformers

from megatron_patch import open_loader
from megatron_patch.config.parse import parse_config
from megatron_patch.models import decoders
from megatron_patch.models.common.architecture import Architecture, TowerShape
from megatron_patch.models.common.layers import DenseMLP, LayerKind
from megatron_patch.models.common.planning import plan_layout
from tests.support import gradients, noisy_model, rewrite_tensors

NARROW = 16


@dataclass(frozen=True)
class NarrowMLP(DenseMLP):
    def spec(self, shape, backend):
        def build(config, **options):
            config = copy.copy(config)
            config.ffn_hidden_size = NARROW
            return backend.mlp()(config=config, **options | {"ffn_hidden_size": NARROW})

        return build

    def rules(self, shape, *names):
        return super().rules(replace(shape, ffn=NARROW), *names)

    def weights(self, shape):
        return super().weights(replace(shape, ffn=NARROW))


PATTERN = (LayerKind(), LayerKind(), LayerKind(mlp=NarrowMLP()))  # no stage below starts where it repeats


def narrowed(name, tensor):
    if "layers.2.mlp." not in name:
        return tensor
    return tensor.narrow(1 if "down_proj" in name else 0, 0, NARROW).contiguous()


def test_two_kinds_of_layer_have_the_gradients_of_one_process_in_a_pipeline(chat_shards, tmp_path, monkeypatch):
    folder = noisy_model(tmp_path / "model", "qwen2_vl")
    batch = next(iter(open_loader(chat_shards, folder, batch_size=4, shuffle=False, workers=0)))
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    reference.model.language_model.layers[2].mlp.down_proj.weight.data[:, NARROW:] = 0
    expected_loss = reference(**batch.to_transformers()).loss.item()

    rewrite_tensors(folder, lambda tensors: {name: narrowed(name, tensor) for name, tensor in tensors.items()})
    monkeypatch.setattr(decoders, "read_llama_like", functools.partial(decoders.read_llama_like, pattern=PATTERN))
    common = f"model.path={folder} data.path={chat_shards} data.shuffle=false train.global_batch_size=4"
    loss, expected = gradients(common.split())
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for layout in ("parallel.stage_layers=[2,2]", "parallel.virtual_pipeline=2"):
        _, actual = gradients(f"{common} parallel.pipeline=2 {layout}".split(), 2)
        for name, gradient in expected.items():
            assert (actual[name] - gradient).abs().max() <= 1e-5 * gradient.abs().max() + 1e-8, name


def test_a_stage_of_light_layers_gets_more_of_them():
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=1024, num_hidden_layers=8, num_attention_heads=4, vocab_size=8
    )
    even = decoders.LLAMA.read_shape(config, tied=False)
    uneven = replace(even, pattern=(LayerKind(),) * 4 + (LayerKind(mlp=NarrowMLP()),) * 4)
    stack = {name: getattr(even, name) for name in ("heads", "kv_heads", "head_dim", "activation", "norm", "norm_eps")}
    sizes = dict.fromkeys(("layers", "hidden", "ffn", "channels", "patch", "temporal_patch", "merge", "out_hidden"), 1)
    tower = TowerShape(**stack, **sizes, gated=False, qkv_bias=False, bias=False)
    keys = parse_config(["parallel.pipeline=2"])
    splits = [plan_layout(keys, Architecture(shape, tower), "cpu", 2).stage_layers for shape in (even, uneven)]
    assert splits == [(4, 4), (3, 5)]
    assert even.forward_flops(1, 0) - uneven.forward_flops(1, 0) == 4 * 2 * 3 * 32 * (1024 - NARROW)
