"""What Energon's loaders call on their way to the methods that our loader calls directly."""

import copy
import random
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

from megatron.energon import (
    Cooker,
    CrudeSample,
    FileStore,
    FilterDataset,
    Sample,
    SavableDataset,
    SkipSample,
    TaskEncoder,
    WorkerConfig,
    basic_sample_keys,
    stateless,
)

from megatron_patch.config.data import DataConfig
from megatron_patch.data.datasets.tars import nothing_to_swap
from megatron_patch.data.energon.bridge import PlainDecoder, SharedCounts
from megatron_patch.data.energon.internals import ErrorHandler, handling_errors
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.pixels import Member
from megatron_patch.data.record import Record
from megatron_patch.data.skips import Skip, SkipLog, Skipped, StreamLimit, describe, modality_of
from megatron_patch.errors import UserError
from megatron_patch.tasks.chat.energon_dataset import ChatMLDataset, Unreadable
from megatron_patch.tasks.chat.samples import ChatMLSample, EncodedSample, TokenizedSample


class EnergonHooks(TaskEncoder):
    """Each dataset that Energon builds runs on a copy of the encoder, so one serves training and validation at once."""

    decoder = PlainDecoder()
    swap_red_blue = DataConfig.swap_red_blue
    max_skipped = DataConfig.max_skipped

    def __init__(self) -> None:
        super().__init__()
        self._is_stream = False  #: whether this is such a copy
        self._skip_log = SkipLog()
        self._tokenizing = self._decoding = StreamLimit(None)

    @abstractmethod
    def tokenize(self, key: str, record: Record, rng: random.Random) -> list[TokenizedSample]: ...

    @abstractmethod
    def add_pixels(self, piece: TokenizedSample, members: Mapping[str, Member]) -> EncodedSample: ...

    @abstractmethod
    def _stop_augmenting(self) -> None: ...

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
        stream._stop_augmenting()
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
        try:
            pieces = self.tokenize(sample.__key__, record, rng)
        except (Skip, MediaError) as error:
            self._skip(self._tokenizing, Skipped.of(error, modality_of(record), describe(record)))
            return  # after a SkipSample from a generator, Energon would begin the next epoch with this sample
        self._tokenizing.note(None)
        origin = {name: getattr(sample, name) for name in ("__restore_key__", "__subflavors__", "__sources__")}
        for piece in pieces:
            yield replace(piece, members=sample.members, **origin)

    @stateless
    def postencode_sample(self, sample: TokenizedSample) -> EncodedSample:
        try:
            encoded = self.add_pixels(sample, sample.members)
        except MediaError as error:
            modality = "video" if any(visual.modality == "video" for _, visual in sample.spans) else "image"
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
            replace(each, dataset=ChatMLDataset(each.dataset, each.aux, self, self.swap_red_blue), aux=None)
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
