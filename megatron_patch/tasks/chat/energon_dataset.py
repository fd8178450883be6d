"""One of the datasets that Energon has opened, made to yield ChatMLSamples.

Left alone, Energon would hand over only the files that dataset.yaml maps, which for our shards is the JSON as a text.
"""

from dataclasses import fields, replace
from functools import partial
from typing import Any

from megatron.energon import (
    BaseCoreDatasetFactory,
    BaseWebdatasetFactory,
    BlendDataset,
    CrudeSample,
    FileStore,
    MapDataset,
    RepeatDataset,
    Sample,
    SavableDataset,
    TaskEncoder,
    basic_sample_keys,
    edataclass,
)

from megatron_patch.data.datasets.base import draw_seed
from megatron_patch.data.datasets.energon import require_samples
from megatron_patch.data.datasets.foreign import Files
from megatron_patch.data.datasets.tar_files import Checksums
from megatron_patch.data.datasets.tars import colours_unknown, format_of, swaps_red_blue
from megatron_patch.data.energon.bridge import (
    PlainDecoder,
    WatchedReader,
    record_of_sample,
    require_sample_type,
    self_described,
)
from megatron_patch.data.energon.chatml import PaiSample
from megatron_patch.data.energon.internals import (
    FieldAccessError,
    RawSample,
    index_in_split,
    typed_loader,
    undecoded,
    wrap_readers,
)
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.shards.format import SplitPart
from megatron_patch.data.skips import Skip, modality_of
from megatron_patch.data.sources.finishing import Origin
from megatron_patch.errors import UserError
from megatron_patch.tasks.chat.samples import ChatMLSample


@edataclass
class Unreadable(Sample):
    """Dropped only after the blend. Energon would otherwise loop for ever over a dataset that has nothing else."""

    skip: Skip


class ChatMLDataset(BaseCoreDatasetFactory):
    __sample_type__ = ChatMLSample

    def __init__(
        self, factory: Any, aux: dict[str, FileStore] | None, encoder: TaskEncoder, swap_red_blue: bool | None
    ) -> None:
        """`factory` and `aux` are Energon's. The encoder supplies its cookers and its decoder."""
        self._factory, self._aux, self._encoder = factory, aux, encoder
        self.paths = factory.paths
        self.subflavors = getattr(factory, "subflavors", None) or {}  # a join has none
        root, kind = self.paths[0], factory.__sample_type__

        self._is_cooked = kind is CrudeSample and any(cooker.is_match(self.subflavors) for cooker in encoder.cookers)
        self._reads_files = isinstance(factory, BaseWebdatasetFactory) and not self._is_cooked
        if not self._is_cooked and (aux or (kind is CrudeSample and not self._reads_files)):
            raise UserError(f"{root} can only be read by a cooker. Add one, or shard it with `megatron-patch shard`.")
        require_samples(factory.shards if isinstance(factory, BaseWebdatasetFactory) else ())
        self._stored = self_described(factory) if self._reads_files else None
        self._checksums = Checksums(self._stored.shards if self._stored else ())
        self._checksums.check_files()
        if self._reads_files and not self._stored:
            self._load_typed = typed_loader(factory, encoder.decoder or PlainDecoder())
            if not issubclass(kind, ChatMLSample):
                require_sample_type(kind, str(root))
        self.is_pai = self._stored.is_pai if self._stored else kind is PaiSample
        if (swap := swaps_red_blue(root, self.is_pai, self.subflavors, swap_red_blue)) is None:
            raise colours_unknown(root)
        self._swap_red_blue = swap

    def __len__(self) -> int:
        return len(self._factory)

    def as_file_store(self) -> FileStore:
        return self._factory.as_file_store()

    def build(self, worker_rotation_offset: int = 0) -> SavableDataset:
        factory = self._factory
        if self._stored and factory.training and any(part.repeats > 1 for part in self._stored.parts):
            return self._repeated(list(self._stored.parts), worker_rotation_offset)
        samples = (undecoded(factory) if self._reads_files else factory).build(worker_rotation_offset)
        samples = wrap_readers(samples, WatchedReader)
        if self._is_cooked:
            samples = self._encoder.build_cook_crude_sample(
                samples,
                worker_config=factory.worker_config,
                subflavors=self.subflavors,
                get_primary_aux=factory.as_file_store,
                aux=self._aux,
            )
        return self._converted(samples)

    def _repeated(self, parts: list[SplitPart], worker_rotation_offset: int) -> SavableDataset:
        """A meta file's datasets, each as often in a pass as it asks for."""
        if self._factory.subset is not None:
            raise UserError(f"A `subset` cannot be taken of {self.paths[0]}, which repeats datasets. Remove it.")
        workers = self._factory.worker_config
        weighted, start = [], 0
        for part in parts:
            raw = undecoded(self._factory, range(start, start + part.samples)).build(worker_rotation_offset + start)
            raw = wrap_readers(raw, WatchedReader)
            repeated = RepeatDataset(self._converted(raw), repeats=part.repeats, worker_config=workers)
            weighted.append((repeated, part.samples * part.repeats))
            start += part.samples
        return BlendDataset(*weighted, worker_config=workers) if len(weighted) > 1 else weighted[0][0]

    def _converted(self, samples: SavableDataset) -> SavableDataset:
        convert = partial(self._convert, samples)
        return MapDataset(samples, convert, stateless_map_fn=True, worker_config=self._factory.worker_config)

    def _convert(self, samples: SavableDataset, sample: RawSample | Sample) -> ChatMLSample | Unreadable:
        if isinstance(sample, Unreadable):  # by its cooker
            return sample
        if self._reads_files:
            keys = basic_sample_keys(sample) | {"__subflavors__": self.subflavors}
        else:
            keys = {field.name: getattr(sample, field.name, None) for field in fields(Sample)}
        index = index_in_split(keys["__restore_key__"])
        origin = (keys["__key__"], self.paths[0].name, index + 1)
        try:
            chat = self._from_files(sample, keys, origin) if self._reads_files else self._from_typed(sample, {}, origin)
        except Skip as skip:
            return Unreadable(**keys, skip=skip)
        # The position that our loader gives the sample when it does not shuffle, and so the same draws.
        position = self._pass_number(samples) * len(self) + index
        return replace(chat, draw_seed=draw_seed(self._factory.worker_config.seed_offset, position))

    def _from_files(self, raw: RawSample, keys: dict[str, Any], origin: Origin) -> ChatMLSample:
        key, files = raw["__key__"], {name: content for name, content in raw.items() if isinstance(content, bytes)}
        if self._stored:
            form, index = format_of(self._stored, self._swap_red_blue), index_in_split(keys["__restore_key__"])
            self._checksums.check_record(index, key, files)
            record = form.record(key, files, origin)
            try:
                self._checksums.check_media(index, files)
            except MediaError as error:
                raise Skip("bad_media", f"a file {error}", modality_of(record)) from None
            return ChatMLSample(**keys, record=record, members=form.members(key, files))
        try:
            typed = self._load_typed(raw)
        except (FieldAccessError, IndexError) as error:
            raise Skip("missing_field", f"{key}: it lacks something that field_map asks for ({error})") from None
        return self._from_typed(typed, files, origin)

    def _from_typed(self, sample: Sample, files: Files, origin: Origin) -> ChatMLSample:
        if isinstance(sample, ChatMLSample):
            return sample
        record, members = record_of_sample(sample, files, origin, self._swap_red_blue)
        return ChatMLSample.derive_from(sample, record=record, members=members)

    def _pass_number(self, samples: SavableDataset) -> int:
        """From Energon's count of this worker's samples, which it restores with each one. Validation has one pass."""
        if not self._factory.training:
            return 0
        workers = self._factory.worker_config
        read_before = workers.active_worker_sample_index // max(workers.num_workers, 1)
        return read_before // samples.len_worker(workers.rank_worker_id())
