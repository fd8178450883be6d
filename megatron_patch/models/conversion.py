"""Hugging Face to Megatron and back, in one process and a few rows at a time; or into transformers, in memory."""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from megatron_patch.checkpoint.carried import CARRIED, NOTHING_CARRIED, Carried
from megatron_patch.checkpoint.descriptions import Patches, copy_descriptions
from megatron_patch.checkpoint.distributed import read_block, read_whole, write_lazily
from megatron_patch.checkpoint.experts import FusedExperts, stored_rows, stored_shapes
from megatron_patch.checkpoint.huggingface import SafetensorsFolder, begin_model_files, finite_as
from megatron_patch.checkpoint.manifest import DESCRIPTIONS, Manifest, checksums
from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.checkpoint.streaming import Piece, in_threads, pieces
from megatron_patch.files import read_json, staged_folder
from megatron_patch.models.export_files import write_descriptions
from megatron_patch.models.notes import lacking_note, layout_note, print_notes, rounding_note
from megatron_patch.models.provenance import write_provenance
from megatron_patch.models.serving import serving_notes
from megatron_patch.models.source import ModelSource, with_loadable_experts
from megatron_patch.models.tuning.lora import merged
from megatron_patch.models.weights import StoredWeights


def write_megatron(source: ModelSource, destination: Path) -> None:
    rules = {rule.key: rule for rule in source.mapping.rules}
    fill, carried = source.weights.fill, source.carried
    outlines = {
        key: torch.empty(rules[key].shape, dtype=own, device="meta") for key, own in exact_types(source).items()
    }
    for name in sorted(carried.tensors):
        outlines[CARRIED + name] = torch.empty(carried.size(name), dtype=torch.uint8, device="meta")

    def read(key: str, piece: Piece) -> torch.Tensor:
        if key not in rules:
            return carried.read(key.removeprefix(CARRIED), piece)
        rule, dtype = rules[key], outlines[key].dtype
        return finite_as(
            " or ".join(rule.sources), read_block(fill, key, rule.shape, piece, _wide_enough(dtype)), dtype
        )

    with staged_folder(destination) as folder:
        summed = write_lazily(outlines, read, folder)
        copy_descriptions(source.location.files, folder / DESCRIPTIONS, {})
        files = checksums(folder, (file for file in folder.rglob("*") if file not in summed))
        files |= {file.name: checksum for file, checksum in summed.items()}
        files = dict(sorted(files.items()))
        types, layout = source.tensor_types, source.expert_layout
        Manifest(types, source.patches, files, expert_layout=layout, carried=carried.tensors).write(folder)


def write_huggingface(
    source: ModelSource, destination: Path, dtype: str | None = None, format: str | None = None
) -> None:
    """Merges any adapter. Keeps the source's tensor names and, unless `dtype` is given, each tensor's type.

    Carried tensors keep theirs in any case.
    """
    manifest = source.location.manifest
    if manifest and not (manifest.training or source.adapter or format):  # `convert` made it: back as it came
        with staged_folder(destination) as folder:
            copy_descriptions(source.location.files, folder, _write_tensors(source, folder, dtype))
        print_notes([layout_note(source, source), lacking_note(source), *serving_notes(source, destination)])
        return
    served = in_format(source, format) if format else merged(source)
    served = with_loadable_experts(served.location.family.for_export(served))
    with staged_folder(destination) as folder:
        write_descriptions(served.location.files, folder, _write_tensors(served, folder, dtype))
        write_provenance(source, folder)
    types = {key: getattr(torch, dtype) if dtype else own for key, own in exact_types(source).items()}
    notes = rounding_note(source, types), layout_note(source, served), lacking_note(served)
    print_notes([*notes, *serving_notes(source, destination)])


def _write_tensors(source: ModelSource, folder: Path, dtype: str | None) -> Patches:
    """Returns the patches for the files that describe them."""
    write_weights(source, folder, dtype, rules_of(source, attached=False), source.carried)
    write_attachment(source, folder, dtype)
    patches = dict(source.patches)
    if dtype:
        own = patches.get("config.json", {})
        patches["config.json"] = own | _retyped(read_json(source.location.files / "config.json") | own, dtype)
    return patches


def write_attachment(source: ModelSource, folder: Path, dtype: str | None) -> None:
    """Its tensors, in a folder of their own."""
    if attachment := source.location.attachment:
        (own := folder / attachment.name).mkdir()
        write_weights(source, own, dtype, rules_of(source, attached=True))


def write_weights(
    source: ModelSource, folder: Path, dtype: str | None, rules: list[Rule], carried: Carried = NOTHING_CARRIED
) -> None:
    """The safetensors files of `huggingface_tensors` and `carried`, with any experts in the source's layout."""
    stored, fill, layout = _stored_names(source), merged(source).weights.fill, source.expert_layout
    types = {name: getattr(torch, dtype or own) for name, own in source.tensor_types.items()}
    outlines = {
        part: torch.empty(size, dtype=types[stored_name], device="meta")
        for rule in rules
        for name, shape in rule.sources.items()
        for stored_name in stored[name]
        for part, size in stored_shapes(stored_name, shape[::-1] if rule.transposed else shape, layout).items()
    }
    files = begin_model_files(outlines | {name: carried.outline(name) for name in sorted(carried.tensors)}, folder)

    def carry(job: tuple[str, Piece]) -> None:
        name, piece = job
        files[name].write(name, carried.read(name, piece), *piece.offset)

    def write(job: tuple[Rule, Piece]) -> int:
        rule, piece = job
        block = read_block(fill, rule.key, rule.shape, piece, _reading_type(source, rule, stored, dtype))
        if rule.transposed:
            parts = [(name, 0, rows) for name, rows in rule.split(block).items()]
        else:
            parts = [(name, region[0].start, rows) for name, region, rows in rule.overlaps(piece.offset, block)]
        for name, first_row, rows in parts:
            for each in stored[name]:
                cast = finite_as(each, rows, types[each])
                for part, row, values in stored_rows(each, rule.sources[name], layout, first_row, cast):
                    files[part].write(part, values, row)
        return sum(rows.numel() * len(stored[name]) for name, _, rows in parts)

    written = in_threads(write, [(rule, piece) for rule in rules for piece in _pieces(rule)])
    assert sum(written) == sum(outline.numel() for outline in outlines.values()), "the rules leave rows out"
    in_threads(carry, carried.pieces())


def _pieces(rule: Rule) -> list[Piece]:
    """A transposed matrix stays whole, since its rows lie scattered over the file."""
    return [Piece((0, 0), rule.shape)] if rule.transposed else pieces(rule.shape)


def huggingface_tensors(
    source: ModelSource, dtype: str | None = None, rules: list[Rule] | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor, or those of `rules`, under its stored name, with any adapter merged and any experts fused."""
    stored, fill = _stored_names(source), merged(source).weights.fill
    for rule in source.mapping.rules if rules is None else rules:
        exact = _reading_type(source, rule, stored, dtype)
        for name, tensor in rule.split(read_whole(fill, rule.key, rule.shape, exact)).items():
            for repeat, stored_name in enumerate(stored[name]):
                wanted = getattr(torch, dtype or source.tensor_types[stored_name])
                yield stored_name, finite_as(stored_name, tensor.clone() if repeat else tensor, wanted)


def in_format(source: ModelSource, name: str, in_memory: bool = False) -> ModelSource:
    """With any adapter merged, as "transformers" or the family's "original" code names and describes it.

    One that stays `in_memory` is only for `load_pretrained`, and has no processor files.
    """
    return source.location.family.reformat(merged(source), name, in_memory)


def rules_of(source: ModelSource, attached: bool) -> list[Rule]:
    """Those of the module that a task has attached, or all the others."""
    prefixes = (f"{attachment.name}.",) if (attachment := source.location.attachment) else ()
    return [rule for rule in source.mapping.rules if rule.key.startswith(prefixes) == attached]


def _reading_type(source: ModelSource, rule: Rule, stored: dict[str, list[str]], dtype: str | None) -> torch.dtype:
    return _wide_enough(getattr(torch, dtype) if dtype else _exact_type(source, rule, stored))


def _wide_enough(dtype: torch.dtype) -> torch.dtype:
    """To read in, so that a value too large for float16 can be told from one that was infinite."""
    return torch.float32 if dtype == torch.float16 else dtype


def _stored_names(source: ModelSource) -> dict[str, list[str]]:
    """For each name in the rules, those it had in the source. A tied head that was stored makes a second."""
    names = defaultdict(list)
    for name in source.tensor_types:
        usual = source.mapping.usual_name(name)
        is_tied_head = usual == source.mapping.head and source.architecture.decoder.tied
        names[source.mapping.embedding if is_tied_head else usual].append(name)
    return names


def exact_types(source: ModelSource) -> dict[str, torch.dtype]:
    """`_exact_type` for each Megatron key."""
    stored = _stored_names(source)
    return {rule.key: _exact_type(source, rule, stored) for rule in source.mapping.rules}


def _exact_type(source: ModelSource, rule: Rule, stored: dict[str, list[str]]) -> torch.dtype:
    """A type that holds all of the rule's tensors without loss."""
    types = [getattr(torch, source.tensor_types[name]) for usual in rule.sources for name in stored[usual]]
    return functools.reduce(torch.promote_types, types)


def _retyped(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Sets the keys that name the weights' type, in whichever spelling and at whichever depth the config has them."""
    sections = {key: _retyped(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    return config | sections | {key: dtype for key in ("dtype", "torch_dtype") if key in config}


def load_pretrained(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    """With any adapter merged, and without a task's attachment. transformers reads the files itself where it can."""
    model = _load(in_format(source, "transformers", in_memory=True), dtype)
    return source.location.family.adapt(model).to(device)


def own_files(source: ModelSource) -> SafetensorsFolder | None:
    """The tensor files that hold the model just as it is, if there are any, and transformers reads their experts."""
    folder = source.weights.folder if isinstance(source.weights, StoredWeights) else None
    if isinstance(folder, FusedExperts) and folder.layout in source.mapping.loadable_layouts:
        folder = folder.folder
    return folder if isinstance(folder, SafetensorsFolder) and folder.path == source.location.folder else None


def config_for_loading(source: ModelSource) -> Any:
    config = copy.deepcopy(source.config)
    if source.architecture.decoder.experts:  # fine-tunes often leave it on, which adds the balance loss to any other
        config.text_config.output_router_logits = False
    return config


def _load(source: ModelSource, dtype: torch.dtype) -> Any:
    transformers.logging.disable_progress_bar()
    model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(source.config)]
    options = {"config": config_for_loading(source), "dtype": dtype}
    if (folder := own_files(source)) and not folder.lacks_index:
        return model_class.from_pretrained(folder.path, **options)
    state = dict(huggingface_tensors(source, str(dtype).removeprefix("torch."), rules_of(source, attached=False)))
    model, report = model_class.from_pretrained(None, state_dict=state, output_loading_info=True, **options)
    assert not report["missing_keys"], f"transformers found no value for {report['missing_keys']}"
    if (source.location.files / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(source.location.files)
    return model
