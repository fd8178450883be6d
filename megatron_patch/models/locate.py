"""Where a model's config, tokenizer and processor files are. Light enough for a loader, which needs no weights."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron_patch.checkpoint.descriptions import Patches, merge_patches
from megatron_patch.checkpoint.hub import fetch, is_hub_id
from megatron_patch.checkpoint.huggingface import is_adapter
from megatron_patch.checkpoint.manifest import DESCRIPTIONS, Manifest, is_megatron_checkpoint
from megatron_patch.checkpoint.runs import Hold, model_of_run
from megatron_patch.config.parse import parse_config
from megatron_patch.config.schema import Config, all_keys, refuse_keys
from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.attachment import Attachment, attachment_in
from megatron_patch.models.chat_template import files_with_template
from megatron_patch.models.family import Family, family_of
from megatron_patch.registry import TASKS, TaskEntry, keys_of_other_tasks


@dataclass(frozen=True)
class Location:
    folder: Path
    family: Family
    manifest: Manifest | None  #: None for a Hugging Face checkpoint
    hold: Hold | None = field(default=None, compare=False)  #: keeps a run from pruning the checkpoint meanwhile
    trained_task: str | None = None  #: as a run's checkpoint records it

    def release(self) -> None:
        """Says that nothing more will be read from the folder."""
        if self.hold:
            self.hold.release()

    @property
    def files(self) -> Path:
        """The folder with config.json, the tokenizer and the processor's settings."""
        return self.folder / DESCRIPTIONS if self.manifest else self.folder

    @property
    def attachment(self) -> Attachment | None:
        return attachment_in(self.files)

    @property
    def task(self) -> str:
        """The default of `train.task`: what it was trained on, or else what its files are made for."""
        if self.trained_task and TASKS[self.trained_task].attachment is self.attachment:
            return self.trained_task
        return self.own_task

    @property
    def own_task(self) -> str:
        if attachment := self.attachment:
            return next(name for name, entry in TASKS.items() if entry.attachment is attachment)
        return self.family.task

    def choose_task(self, config: Config) -> TaskEntry:
        """The run's. Refuses one that cannot train this model, and the keys of other tasks and families."""
        name = config.train.task or self.task
        task = TASKS[name]
        if self.family.task not in task.lineage or self.attachment not in (None, task.attachment):
            raise UserError(f"train.task={name}, but this model is one for the {self.own_task} task. Remove the key.")
        refuse_keys(config.all_added, keys_of_other_tasks(name), f"the {name} task")
        self.family.refuse_foreign_keys(config.all_added)
        return task

    def with_files(self, files: Path) -> "Location":
        return Location(files, family_of(files), None, trained_task=self.trained_task)


def locate(path: str, *, weights: bool) -> Location:
    """Takes a hub id, a Hugging Face folder, a Megatron checkpoint, or a run folder for the step that it stands for."""
    named = fetch(path, weights=False)
    folder = model_of_run(named)
    if is_megatron_checkpoint(folder) or not folder.exists():
        try:
            hold = Hold(folder)
        except FileNotFoundError:
            if model_of_run(named) != folder:  # the run has just saved a later step, and pruned this one
                return locate(path, weights=weights)
            hold = None
        manifest = Manifest.read(folder)
        family = family_of(folder / DESCRIPTIONS)
        if task := (manifest.training or {}).get("keys", {}).get("train.task"):
            TASKS.require(task, f"{folder} was trained on the task")
        return Location(folder, family, manifest, hold, task)
    if folder != named:  # a finished run whose checkpoint has been removed
        return locate(str(folder), weights=weights)
    family = family_of(folder)  # refuses before the large download
    return Location(fetch(path, weights=weights), family, None)


def context_length(location: Location) -> int:
    config = read_json(location.files / "config.json")
    text = config.get("text_config") or config.get("llm_config") or config
    length = text.get("max_position_embeddings", 32768)
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if "yarn" in (rope.get("rope_type"), rope.get("type")) and isinstance(rope.get("factor"), int | float):
        return max(length, int(rope["factor"] * (rope.get("original_max_position_embeddings") or length)))
    return length


def locate_start(config: Config) -> Location:
    """As `open_start` resolves it, but for what a task attaches. Only parts and an adapter's local base are read."""
    model, adapter = config.without("path").model, config.lora.path  # a family's own files hold only weights
    changed = adapter or model.new_tokens or any(all_keys()[name].affects == "start" for name in model.added)
    if not (model.path or model.vision or adapter):
        raise UserError("Name the model with --model, or its parts with model.vision and model.language.")
    trained_task = None
    if model.path and not is_adapter(fetch(model.path, weights=False)):
        location = locate(model.path, weights=False)
        trained_task = location.trained_task
        if location.manifest and location.manifest.patches:
            from megatron_patch.models.assembly import patched_files

            location = location.with_files(patched_files(location.files, inherited_patches(location)))
            model = replace(model, path=str(location.folder))
        if not changed:
            template = model.chat_template
            return location.with_files(files_with_template(location.files, template)) if template else location

    from megatron_patch.models.start import open_model  # these import Megatron
    from megatron_patch.models.tuning.tokens import add_tokens

    reads_weights = model.vision or (not (adapter and model.path) and _checks_local_base(str(adapter or model.path)))
    model = replace(model, init=model.init if reads_weights else "random")
    source = add_tokens(open_model(replace(config, model=model)), model.new_tokens)
    return replace(source.location, trained_task=trained_task)


def inherited_patches(checkpoint: Location) -> Patches:
    """What a next stage takes over. Formats 1 and 2 also stored the caps that came from `data.seq_length`."""
    manifest = checkpoint.manifest
    assert manifest is not None
    settings = (manifest.training or {}).get("settings")
    if settings is None or checkpoint.family.task != "chat":
        return manifest.patches
    keys = [f"{key}={value}" for key, value in settings.items() if key.startswith("data.") and value is not None]
    inputs = checkpoint.family.inputs(checkpoint.files, parse_config(keys).data)
    return merge_patches(manifest.patches, inputs.export_patches())


def _checks_local_base(path: str) -> bool:
    """Whether it is an adapter that knows its base's weights, and those need no download."""
    from megatron_patch.models.start import adapter_base
    from megatron_patch.models.tuning.peft_files import base_fingerprint, read_peft_config

    if not is_adapter(folder := fetch(path, weights=False)):
        return False
    is_local = not is_hub_id(adapter_base(path, read_peft_config(folder)))
    return is_local and base_fingerprint(fetch(path, weights=True)) is not None
