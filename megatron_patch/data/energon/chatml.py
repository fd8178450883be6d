"""The classes that Pai-Megatron-Patch's dataset.yaml names. Its package is named like ours, so Energon looks here."""

from typing import Any

from megatron.energon import DefaultDecoderWebdatasetFactory, Sample, edataclass


@edataclass
class PaiSample(Sample):
    conversation: Any
    imgs: Any = None
    videos: Any = None
    audios: Any = None


class ChatMLWebdataset(DefaultDecoderWebdatasetFactory[PaiSample]):
    __sample_type__ = PaiSample


ChatMLSample = PaiSample  #: as a `sample_type`; the ChatMLSample that our package exports is another class
