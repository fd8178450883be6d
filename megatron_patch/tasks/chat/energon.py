"""What Energon's loaders call on their way to the methods that our loader calls directly.

`encoder.skipped` and `encoder.counts` count skipped and shrunk samples, including those that workers read ahead. A
worker raises `UserError` when it skips too many, which can happen to its share of a tiny dataset; use fewer workers
then.

One encoder can serve `get_val_dataset` too, where it never augments and always draws the same answers. In training,
draws follow from the `seed_offset`, the epoch and the sample's place, so they equal our loader's only where that does
not shuffle or blend.

Energon 7.4 has limits of its own. A state restores only with the same ranks and workers, and needs
`torch.load(..., weights_only=False)`. With workers, saving hangs before the first batch. After a restore, take one
batch for each worker before saving again, or batches repeat. `restore_sample` fails on packed batches.
"""

import copy
import random
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any, Self

from megatron.energon import (
    BaseCoreDatasetFactory,
    BaseWebdatasetFactory,
    BlendDataset,
    Cooker,
    CrudeSample,
    FileStore,
    FilterDataset,
    MapDataset,
    RepeatDataset,
    Sample,
    SavableDataset,
    SkipSample,
    TaskEncoder,
    WorkerConfig,
    basic_sample_keys,
    edataclass,
    stateless,
)

from megatron_patch.config.data import DataConfig
from megatron_patch.data.datasets.base import draw_seed
from megatron_patch.data.datasets.energon import require_samples
from megatron_patch.data.datasets.foreign import Files
from megatron_patch.data.datasets.tar_files import Checksums
from megatron_patch.data.datasets.tars import colours_unknown, format_of, nothing_to_swap, swaps_red_blue
from megatron_patch.data.energon.bridge import (
    PlainDecoder,
    SharedCounts,
    WatchedReader,
    record_of_sample,
    require_sample_type,
    self_described,
)
from megatron_patch.data.energon.chatml import PaiSample
from megatron_patch.data.energon.internals import (
    ErrorHandler,
    FieldAccessError,
    RawSample,
    handling_errors,
    index_in_split,
    typed_loader,
    undecoded,
    wrap_readers,
)
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.pixels import Member
from megatron_patch.data.record import Record
from megatron_patch.data.shards.format import SplitPart
from megatron_patch.data.skips import (
    MIN_SAMPLES_JUDGED,
    Skip,
    SkipLog,
    Skipped,
    StreamLimit,
    describe,
    modality_of,
    skipping_failures,
)
from megatron_patch.data.sources.finishing import Origin
from megatron_patch.errors import UserError
from megatron_patch.tasks.chat.samples import ChatMLSample, EncodedSample, TokenizedSample
from megatron_patch.tasks.chat.template import stop_for_template


@edataclass
class Unreadable(Sample):
    """Dropped only after the blend. Energon would otherwise loop for ever over a dataset that has nothing else."""

    skip: Skip


class ChatMLDataset(BaseCoreDatasetFactory):
    """One of the datasets that Energon has opened, made to yield ChatMLSamples.

    Left alone, Energon would hand over only the files that dataset.yaml maps: for our shards, the JSON as a text.
    """

    __sample_type__ = ChatMLSample

    def __init__(
        self,
        factory: Any,
        aux: dict[str, FileStore] | None,
        encoder: TaskEncoder,
        swap_red_blue: bool | None,
        bit_depth: int | None,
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
        self._swap_red_blue, self._bit_depth = swap, bit_depth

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
            form = format_of(self._stored, self._swap_red_blue, self._bit_depth)
            index = index_in_split(keys["__restore_key__"])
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
        record, members = record_of_sample(sample, files, origin, self._swap_red_blue, self._bit_depth)
        return ChatMLSample.derive_from(sample, record=record, members=members)

    def _pass_number(self, samples: SavableDataset) -> int:
        """From Energon's count of this worker's samples, which it restores with each one. Validation has one pass."""
        if not self._factory.training:
            return 0
        workers = self._factory.worker_config
        read_before = workers.active_worker_sample_index // max(workers.num_workers, 1)
        return read_before // samples.len_worker(workers.rank_worker_id())


class EnergonHooks(TaskEncoder):
    """Each dataset that Energon builds runs on a copy of the encoder, so one serves training and validation at once."""

    decoder = PlainDecoder()
    swap_red_blue = DataConfig.swap_red_blue
    bit_depth = DataConfig.bit_depth
    max_skipped = DataConfig.max_skipped

    def __init__(self, augment: bool) -> None:
        super().__init__()
        self._augment = augment
        self._is_stream = False  #: whether this is such a copy
        self._skip_log = SkipLog()
        self._seen = 0  #: samples that this worker has tried to tokenise
        self._tokenizing = self._decoding = StreamLimit(None)

    @abstractmethod
    def tokenize(self, key: str, record: Record, rng: random.Random) -> list[TokenizedSample]: ...

    @abstractmethod
    def add_pixels(self, piece: TokenizedSample, members: Mapping[str, Member]) -> EncodedSample: ...

    @property
    def skipped(self) -> Counter[str]:
        """By "reason/modality": what Energon's loaders and their workers have left out so far."""
        return self._skipped.read()

    @property
    def counts(self) -> Counter[str]:
        """Likewise, the samples that were `shrunk`, and what was left out of samples, such as `stripped_reasoning`."""
        return self._counts.read()

    @cached_property
    def _skipped(self) -> SharedCounts:
        return SharedCounts()

    @cached_property
    def _counts(self) -> SharedCounts:
        return SharedCounts()

    def build_train_datasets(self, *, datasets: list[Any], **options: Any) -> SavableDataset:
        stream = self._new_stream(self.max_skipped)
        datasets = stream._as_chat(datasets)
        if self.swap_red_blue and not any(each.dataset.is_pai for each in datasets):
            raise nothing_to_swap(" with ".join(str(each.dataset.paths[0]) for each in datasets))
        return stream._build(TaskEncoder.build_train_datasets, datasets=datasets, **options)

    def build_val_datasets(self, *, datasets: list[Any], **options: Any) -> SavableDataset:
        stream = self._new_stream(max_skipped=None)
        stream._augment = False
        return stream._build(TaskEncoder.build_val_datasets, datasets=stream._as_chat(datasets), **options)

    def build_encode_sample(self, dataset: SavableDataset, *, worker_config: WorkerConfig) -> SavableDataset:
        readable = FilterDataset(dataset, filter_fn=self._is_readable, worker_config=worker_config)
        return super().build_encode_sample(readable, worker_config=worker_config)

    @stateless
    def cook_crude_sample(self, sample: CrudeSample, cooker: Cooker, aux: dict[str, FileStore]) -> Sample:
        try:
            return super().cook_crude_sample(sample, cooker, aux)
        except Skip as skip:
            return Unreadable(**basic_sample_keys(sample), skip=skip)

    # Not `restore_seeds`, which draws differently when a resume falls between the rows of a document.
    @stateless
    def preencode_sample(self, sample: ChatMLSample) -> Iterator[TokenizedSample]:
        record = sample.record
        rng = random.Random(sample.draw_seed or repr(sample.__restore_key__))
        self._seen += 1
        try:
            with skipping_failures():
                pieces = self.tokenize(sample.__key__, record, rng)
        except (Skip, MediaError) as error:
            if self._seen <= MIN_SAMPLES_JUDGED:  # a stream cannot be tried before it starts
                stop_for_template(error)
            self._skip(self._tokenizing, Skipped.of(error, modality_of(record), describe(record)))
            return  # after a SkipSample from a generator, Energon would begin the next epoch with this sample
        self._tokenizing.note(None)
        origin = {name: getattr(sample, name) for name in ("__restore_key__", "__subflavors__", "__sources__")}
        for piece in pieces:
            yield replace(piece, members=sample.members, **origin)

    @stateless
    def postencode_sample(self, sample: TokenizedSample) -> EncodedSample:
        try:
            with skipping_failures():
                encoded = self.add_pixels(sample, sample.members)
        except (Skip, MediaError) as error:
            shown = {visual.modality for _, visual in sample.spans}
            modality = "video" if "video" in shown else "image" if shown else "text"
            self._skip(self._decoding, Skipped.of(error, modality, _place(sample)))
            raise SkipSample from None
        self._decoding.note(None)
        self._counts.add(sample.counts | ({"shrunk": 1} if sample.shrunk else {}))
        return encoded

    def _new_stream(self, max_skipped: float | None) -> Self:
        stream = copy.copy(self)
        stream._is_stream = True
        stream._skipped, stream._counts = self._skipped, self._counts  # made now, before any worker is forked
        # Packing tokenises a whole buffer before it decodes anything, so neither step can vouch for the other.
        stream._tokenizing, stream._decoding = StreamLimit(max_skipped), StreamLimit(max_skipped)
        return stream

    def _as_chat(self, datasets: list[Any]) -> list[Any]:
        return [
            replace(
                each, dataset=ChatMLDataset(each.dataset, each.aux, self, self.swap_red_blue, self.bit_depth), aux=None
            )
            for each in datasets
        ]

    def _build(self, build: Callable[..., SavableDataset], worker_config: WorkerConfig, **options: Any) -> Any:
        with handling_errors(worker_config, partial(self._handle_error, worker_config.global_error_handler)):
            return build(self, worker_config=worker_config, **options)

    def _handle_error(self, otherwise: ErrorHandler, error: Exception, sample: Any, sources: Any) -> None:
        """By default Energon prints any error and goes on, even one that must stop the run."""
        if isinstance(error, UserError):
            raise error
        if isinstance(error, Skip):  # from the decoder, before a cooker or a join; Energon stops at 100 in a row
            self._skipped.add(self._skip_log.count([Skipped.of(error, "unknown", "a sample")]))
        else:
            otherwise(error, sample, sources)

    def _is_readable(self, sample: ChatMLSample | Unreadable) -> bool:
        if isinstance(sample, Unreadable):
            self._skip(self._tokenizing, Skipped.of(sample.skip, "unknown", _place(sample)))
        return not isinstance(sample, Unreadable)

    def _skip(self, limit: StreamLimit, skipped: Skipped) -> None:
        self._skipped.add(self._skip_log.count([skipped]))
        limit.note(skipped)


def _place(sample: Sample) -> str:
    dataset = sample.__sources__[0].dataset_path if sample.__sources__ else "a dataset"
    return f"sample {sample.__key__} of {dataset}"
