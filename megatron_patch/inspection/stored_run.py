"""The keys, the model and the data of a run, as it trained on them. Nothing in its folder changes."""

from collections.abc import Sequence
from pathlib import Path

from megatron_patch.checkpoint.manifest import saved_checkpoints
from megatron_patch.config.schema import Config
from megatron_patch.data.datasets.mixture import Member, Mixture
from megatron_patch.data.listing import Listed, listed_in
from megatron_patch.errors import UserError
from megatron_patch.models.locate import Location, locate, locate_start
from megatron_patch.training.request import read_request
from megatron_patch.training.starts import latest_start, own_shards


class StoredRun:
    def __init__(self, run_dir: Path, settings: Sequence[str]) -> None:
        self.dir = run_dir
        self.config: Config = read_request([str(run_dir), *settings]).config
        self._is_moved = bool(settings)

    def location(self) -> Location:
        if saved_checkpoints(self.dir) or (self.dir / "hf").exists():
            return locate(str(self.dir), weights=False)
        origin = self.config.run.from_
        return locate(origin, weights=False) if origin else locate_start(self.config)

    def training_data(self) -> Mixture:
        members = tuple(self._member(each) for each in listed_in(self.config.data) if not each.validates)
        return Mixture(members, stated_splits=latest_start(self.dir).get("stated_splits", False))

    def other_data(self) -> UserError:
        return UserError(
            f"{', '.join(self.config.data.paths)} no longer holds the samples that {self.dir} trained on. If they are "
            "elsewhere now, add data.path=PLACE."
        )

    def _member(self, listed: Listed) -> Member:
        """Its own shards are as they were, whatever has become of the annotations."""
        if not (shards := own_shards(self.dir, listed.folder)):
            return listed.member()
        if shards.exists():
            return listed.member(str(shards))
        if self._is_moved:
            return listed.member()
        raise UserError(f"{shards} is gone. If those shards are elsewhere now, add data.path=PLACE.")
