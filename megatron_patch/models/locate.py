"""What `model.path` points at. Light enough for a loader, which needs only the tokenizer and processor files."""

from dataclasses import dataclass, field
from pathlib import Path

from megatron_patch.checkpoint.huggingface import fetch
from megatron_patch.checkpoint.manifest import DESCRIPTIONS, Manifest, is_megatron_checkpoint
from megatron_patch.checkpoint.runs import Hold, model_of_run
from megatron_patch.config.schema import Config, refuse_keys
from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.attachment import Attachment, attachment_in
from megatron_patch.models.family import Family, family_of
from megatron_patch.registry import TASKS, TaskEntry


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
        return self.trained_task or self.own_task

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
        others = [group for entry in TASKS.values() for group in entry.keys if group not in task.keys]
        refuse_keys(config.all_added, others, f"the {name} task")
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
    return (config.get("text_config") or config.get("llm_config") or config).get("max_position_embeddings", 32768)
