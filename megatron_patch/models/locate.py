"""What `model.path` points at. Light enough for a loader, which needs only the tokenizer and processor files."""

from dataclasses import dataclass, field
from pathlib import Path

from megatron_patch.checkpoint.huggingface import fetch
from megatron_patch.checkpoint.manifest import DESCRIPTIONS, Manifest, is_megatron_checkpoint
from megatron_patch.checkpoint.runs import Hold, model_of_run
from megatron_patch.files import read_json
from megatron_patch.models.registry import LOCATOR_FILE, Family, family_of


@dataclass(frozen=True)
class Location:
    folder: Path
    family: Family
    manifest: Manifest | None  #: None for a Hugging Face checkpoint
    hold: Hold | None = field(default=None, compare=False)  #: keeps a run from pruning the checkpoint meanwhile

    def release(self) -> None:
        """Says that nothing more will be read from the folder."""
        if self.hold:
            self.hold.release()

    @property
    def files(self) -> Path:
        """The folder with config.json, the tokenizer and the processor's settings."""
        return self.folder / DESCRIPTIONS if self.manifest else self.folder

    @property
    def task(self) -> str:
        return "search" if (self.files / LOCATOR_FILE).exists() else self.family.task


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
        return Location(folder, family_of(folder / DESCRIPTIONS), manifest, hold)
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
