"""The GPUs that are known by name, for plans and for MFU.

The rates are those of NVIDIA's data sheet for each card, written down from memory and not checked against the sheets:
dense bf16 with fp32 sums, and links in one direction. The memory is about what a fresh process finds free. The network
and the node are no property of a card. They are those of NVIDIA's DGX and NVL72 systems, with one adapter for each GPU;
PCIe cards are taken to share 400 Gb/s among eight.
"""

import re
from dataclasses import dataclass, replace

from megatron_patch.config.keys import Count, Positive, checked
from megatron_patch.errors import UserError


@dataclass(frozen=True)
class Card:
    name: str
    memory: float  #: GiB
    tflops: float
    bandwidth: float  #: GB/s, of its memory
    link: float  #: GB/s, to the other GPUs of its node
    network: float  #: GB/s, to other nodes, for each GPU
    node: int = 8  #: the GPUs that the link joins

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.memory:g} GiB free, {self.tflops:g} TFLOP/s, memory {self.bandwidth:g} GB/s, "
            f"{self.link:g} GB/s within nodes of {self.node} and {self.network:g} GB/s between them"
        )


#: A name that leaves out the size or the form means the first that has the rest.
CARDS = (
    Card("A100 80GB", 78.5, 312, 2039, 300, 25),
    Card("A100 40GB", 38.8, 312, 1555, 300, 25),
    Card("A100 PCIe 80GB", 78.5, 312, 1935, 32, 6),
    Card("A100 PCIe 40GB", 38.8, 312, 1555, 32, 6),
    Card("A800 80GB", 78.5, 312, 2039, 200, 25),
    Card("A800 PCIe 80GB", 78.5, 312, 1935, 32, 6),
    Card("H100 80GB", 78.5, 989, 3350, 450, 50),
    Card("H100 PCIe 80GB", 78.5, 756, 2000, 64, 6),
    Card("H100 NVL 94GB", 92.5, 835, 3900, 64, 6),
    Card("H800 80GB", 78.5, 989, 3350, 200, 50),
    Card("H800 PCIe 80GB", 78.5, 756, 2000, 64, 6),
    Card("H800 NVL 94GB", 92.5, 835, 3900, 64, 6),
    Card("H200 141GB", 139, 989, 4800, 450, 50),
    Card("H200 NVL 141GB", 139, 835, 4800, 64, 6),
    Card("H20 96GB", 94.5, 148, 4000, 450, 25),
    Card("GH200 96GB", 94, 989, 4000, 450, 50, node=1),
    Card("B200 180GB", 177.5, 2250, 7700, 900, 50),
    Card("B300 288GB", 267, 2250, 8000, 900, 100),
    Card("GB200 186GB", 183.5, 2500, 8000, 900, 50, node=72),
    Card("GB300 288GB", 276, 2500, 8000, 900, 100, node=72),
    Card("L40S PCIe 48GB", 44, 362, 864, 32, 6),
    Card("A6000 PCIe 48GB", 47, 155, 768, 32, 6),
    Card("4090 PCIe 24GB", 23, 165, 1008, 32, 6),
    Card("5090 PCIe 32GB", 30.8, 209, 1792, 64, 6),
)
USUAL_CARD = next(card for card in CARDS if card.name == "H100 80GB")
_FIGURES = ("memory", "tflops", "bandwidth", "link", "network", "node")
_OWN_CARD = (
    "Give your own as --gpu memory=46,tflops=180,bandwidth=860,link=32,network=12.5,node=4: its free memory in GiB, "
    "its dense bf16 TFLOP/s, the GB/s of its memory, of its links within a node and of its share of the network, and "
    "the GPUs of a node. After a known name, as in H100,node=4, some of them are enough."
)


def known_card(name: str) -> Card | None:
    """By the driver's name. That may state another size than the card's, such as its CPU's memory."""
    return _of_stated_size(name) or next(iter(_variants(name)), None)


def read_card(written: str) -> Card:
    """A name, figures as `field=value`, or both, with commas between them."""
    parts = [part.strip() for part in written.split(",") if part.strip()]
    name, figures = " ".join(part for part in parts if "=" not in part), {}
    for field, _, value in (part.partition("=") for part in parts if "=" in part):
        if (field := field.strip().lower()) not in _FIGURES:
            raise UserError(f"--gpu has no figure called {field}. {_OWN_CARD}")
        figures[field] = checked(Count if field == "node" else Positive, value.strip(), f"--gpu {field}={value}")
    if card := _of_stated_size(name):
        return replace(card, **figures)
    if missing := [field for field in _FIGURES if field not in figures]:
        fault = f"--gpu lacks {', '.join(missing)}" if figures else f"--gpu {written} is not known"
        raise UserError(f"{fault}. The known cards are {', '.join(card.name for card in CARDS)}. {_OWN_CARD}")
    return Card(name or "Your GPU", **figures)


def _variants(name: str) -> list[Card]:
    """Of the model and the form that it names. A MIG is only a slice of one, and two models are none."""
    name = name.upper()
    cards = [card for card in CARDS if re.search(rf"(?<![\dG]){card.name.split()[0]}(?!\d)", name)]
    forms = [form for form in ("PCIe", "NVL") if re.search(rf"{form.upper()}(?!\d|INK)", name)]
    if "MIG" in name or len({card.name.split()[0] for card in cards}) > 1:
        return []
    return [card for card in cards if all(form in card.name for form in forms)]


def _of_stated_size(name: str) -> Card | None:
    if not (cards := _variants(name)):
        return None
    rest = name.upper().partition(cards[0].name.split()[0])[2]
    size = re.search(r"(?<![A-Z\d])\d+(?= ?G|\b)", rest)
    if not size or size[0] in ("120", "480"):  # a Grace CPU's memory
        return cards[0]
    return next((card for card in cards if card.name.endswith(f" {size[0]}GB")), None)
