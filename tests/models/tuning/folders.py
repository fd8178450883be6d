"""Models and adapters as other trainers leave them.

A builder takes the `noisy_models` fixture and a path that does not exist yet, and writes the folder there. Those in
`SOUND` return the model that the folder stands for, as transformers and PEFT run it.
"""

import json
import re
import shutil

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models.tuning.peers import load, write_peft_adapter
from tests.support import edit_json, read_tensors

FACTORS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
TABLES = ["embed_tokens", "lm_head"]
PATTERNS = {
    "rank_pattern": {"v_proj": 2, r"layers\.[01]\..*q_proj": 7, "up_proj": 3},
    "alpha_pattern": {"v_proj": 20, r"1\.self_attn\.q_proj": 3, "o_proj": 5},
}


def adapter(*changes, family="qwen2_5_vl", tied=False, **settings):
    """PEFT's adapter on q_proj and v_proj, and then each change to its folder."""

    def build(models, folder):
        base = models(family, tie_word_embeddings=True) if tied else models(family)
        model = write_peft_adapter(base, folder, **{"target_modules": ["q_proj", "v_proj"], **settings})
        for change in changes:
            change(folder)
        return model

    return build


def tensors(change):
    return lambda folder: save_file(change(load_file(folder / FACTORS)), folder / FACTORS)


def renamed(pattern, replacement):
    return tensors(lambda stored: {re.sub(pattern, replacement, name): value for name, value in stored.items()})


def without(pattern):
    return tensors(lambda stored: {name: value for name, value in stored.items() if not re.search(pattern, name)})


def replaced(pattern, make):
    return tensors(lambda stored: stored | {n: make(value) for n, value in stored.items() if re.search(pattern, n)})


def config(**keys):
    return lambda folder: edit_json(folder / CONFIG, **keys)


def saved(name, content):
    return lambda folder: torch.save(content, folder / name)


def pickled(folder):
    torch.save(load_file(folder / FACTORS), folder / "adapter_model.bin")


def removed(name):
    return lambda folder: (folder / name).unlink()


def beside_its_base(folder):
    shutil.copytree(json.loads((folder / CONFIG).read_text())["base_model_name_or_path"], folder, dirs_exist_ok=True)
    edit_json(folder / CONFIG, base_model_name_or_path="/on/another/machine")


EARLIER_NAMES = (renamed(r"model\.language_model\.", "model."), renamed(r"model\.visual\.", "visual."))
TRAINERS_FILES = [saved(name, {"step": 3}) for name in ("optimizer.pt", "rng_state_0.pth", "training_args.bin")]


def within_its_base(models, folder):
    adapter(beside_its_base)(models, folder)
    return load(folder).eval()


def with_tower_file(models, folder):
    """As ms-swift's lora_llm tuner saves it."""
    model = adapter()(models, folder)
    tower = {name: parameter.data for name, parameter in model.named_parameters() if ".visual." in name}
    for values in tower.values():
        values += 0.05 * torch.randn_like(values)
    save_file(tower, folder / "vit.safetensors")
    return model


def resized(modules, *, tied, tokens=("<a>", "<b>", "<c>"), save_embedding_layers=True):
    """The tables have one spare row, so they shrink if there are no `tokens`."""

    def build(models, folder):
        torch.manual_seed(0)
        base = models("qwen2_5_vl", tie_word_embeddings=True) if tied else models("qwen2_5_vl")
        model, tokenizer = load(base), transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(list(tokens))
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=modules))
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
        tokenizer.save_pretrained(folder)
        return model.eval()

    return build


def stored_as(name, shards=1, index=True, **options):
    """A whole model in files like `name`."""

    def build(models, folder):
        base, (stem, suffix) = models("qwen2_5_vl"), name.split(".")
        shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        files = [f"{stem}-{n + 1:05}-of-{shards:05}.{suffix}" for n in range(shards)] if shards > 1 else [name]
        values = read_tensors(base)
        places = {key: files[number % shards] for number, key in enumerate(values)}
        for file in files:
            some = {key: value.clone() for key, value in values.items() if places[key] == file}
            (torch.save if suffix == "bin" else save_file)(some, folder / file, **options)
        if shards > 1 and index:
            (folder / f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        return load(folder if index else base).eval()

    return build


SOUND_ADAPTERS = {
    "within its base": within_its_base,
    "vit.safetensors": with_tower_file,
    "a Trainer's files": adapter(*TRAINERS_FILES),
    "pickled": adapter(pickled, removed(FACTORS)),
    "in both formats": adapter(pickled),
    "its name in the keys": adapter(renamed(r"(lora_[AB])\.", r"\1.default.")),
    "a raw state dict": adapter(
        renamed(r"(lora_[AB])\.", r"\1.default."),
        renamed(r"merger\.", "merger.modules_to_save.default."),
        modules_to_save=["merger"],
    ),
    "compiled": adapter(renamed("^", "_orig_mod.")),
    "earlier names": adapter(*EARLIER_NAMES, target_modules=["q_proj", "qkv"], modules_to_save=["merger"]),
    "earlier names and patterns": adapter(
        *EARLIER_NAMES,
        config(target_modules=r"^(model).*\.(up_proj|q_proj)$", alpha_pattern={r"^model\.layers\.0\..*": 3}),
        target_modules=r"model\.language_model.*\.(up_proj|q_proj)",
        alpha_pattern={r"language_model\.layers\.0\..*": 3},
    ),
    "rank and alpha patterns": adapter(target_modules=["q_proj", "v_proj", "o_proj", "up_proj"], **PATTERNS),
    "rsLoRA with patterns": adapter(use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={"q_proj": 5}),
    "some layers": adapter(target_modules=["up_proj"], layers_to_transform=[1, 2], layers_pattern="layers"),
    "one layer of each stack": adapter(target_modules=["up_proj"], layers_to_transform=0),
    "excluded modules": adapter(target_modules=["up_proj", "q_proj"], exclude_modules=r".*visual.*"),
    "resized tables": resized(TABLES, tied=False),
    "resized, tied tables": resized(TABLES, tied=True),
    "resized, with the tied head untrained": resized(["embed_tokens"], tied=True),
    "shrunk, without the tied head": resized(["embed_tokens"], tied=True, tokens=(), save_embedding_layers=False),
    "shrunk, without the head": resized(["embed_tokens"], tied=False, tokens=(), save_embedding_layers=False),
    **{
        f"all-linear on {family}": adapter(
            config(target_modules="all-linear"), family=family, target_modules="all-linear"
        )
        for family in ("qwen3_vl", "internvl", "smolvlm")
    },
}
SOUND_MODELS = {
    "pytorch_model.bin": stored_as("pytorch_model.bin"),
    "pickled by an early torch": stored_as("pytorch_model.bin", _use_new_zipfile_serialization=False),
    "pickled shards": stored_as("pytorch_model.bin", shards=3),
    "shards without their index": stored_as("model.safetensors", shards=3, index=False),
}
SOUND = SOUND_ADAPTERS | SOUND_MODELS

#: Each with what the refusal must name.
REFUSED = {
    "no tensors": (adapter(without(".")), "holds no LoRA factors"),
    "no tensor file": (adapter(beside_its_base, removed(FACTORS)), "no adapter_model.safetensors"),
    "empty tensors": (adapter(replaced("lora_B", lambda _: torch.empty(0))), r"lora_B\.weight is empty"),
    "layers missing": (adapter(without(r"layers\.[123]")), r"no factors for 6 of the 8 .*layers\.1\.self_attn\.q_proj"),
    "layers missing, with earlier names": (adapter(without(r"layers\.3"), *EARLIER_NAMES), r"layers\.3\.self_attn"),
    "one factor missing": (adapter(without(r"2\.self_attn\.v_proj\.lora_B")), r"lacks .*2\.self_attn\.v_proj\.lora_B"),
    "a saved module missing": (adapter(without("merger"), modules_to_save=["merger"]), r"trained copy of .*merger"),
    "token rows missing": (adapter(without("token_adapter"), trainable_token_indices=[97]), "trainable_tokens_delta"),
    "not in target_modules": (adapter(config(target_modules=["q_proj"])), r"factors for .*v_proj, but target_modules"),
    "in exclude_modules": (adapter(config(exclude_modules=["v_proj"])), r"has factors for .*v_proj"),
    "not in layers_to_transform": (adapter(config(layers_to_transform=[0, 1, 2])), r"has factors for .*layers\.3"),
    "no target_modules": (adapter(config(target_modules=None)), "target_modules=None"),
    "a broken pattern": (adapter(config(rank_pattern={"(q": 2})), "rank_pattern=.*no regular expression"),
    "NaN": (
        adapter(replaced(r"2\.self_attn\.q", lambda value: value * torch.nan)),
        r"2\.self_attn\.q_proj.*not finite",
    ),
    "another weight file": (adapter(saved("non_lora_trainables.bin", {})), r"non_lora_trainables\.bin"),
    "one in capitals": (adapter(saved("Projector.PT", {})), r"Projector\.PT"),
    "two formats that differ": (adapter(pickled, replaced("lora_B", torch.neg)), "two different values"),
    "an unknown tensor": (adapter(tensors(lambda stored: stored | {"v_head.weight": torch.ones(2)})), "v_head"),
    "LoRA on the head": (adapter(target_modules=["lm_head"], save_embedding_layers=False), "adapts lm_head"),
    "the language model's names": (
        adapter(renamed(r"model\.language_model\.", "model."), family="qwen3_vl"),
        r"calls that module model\.language_model\.layers\.0.* prefix model\. ",
    ),
    "grown, without the tied head": (
        resized(["embed_tokens"], tied=True, save_embedding_layers=False),
        "tied table that was resized from 271 to 273 rows, but it came without its head",
    ),
}
