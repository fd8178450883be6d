import pytest

from megatron_patch import UserError
from megatron_patch.planning.cards import CARDS, Card, read_card


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("H100 80GB", ["h100", "H100-80GB", "h100_sxm5", "H100SXM", "NVIDIA H100 80GB HBM3", " H100 NVLink "]),
        ("H100 NVL 94GB", ["NVIDIA H100 NVL", "h100-94gb"]),
        ("H100 PCIe 80GB", ["NVIDIA H100 PCIe", "h100-pcie"]),
        ("A100 80GB", ["A100", "NVIDIA A100-SXM4-80GB", "a100-80", "a100 80 GiB"]),
        ("A100 40GB", ["A100 40GB", "a100_40g", "A100-40", "NVIDIA A100-SXM4-40GB"]),
        ("A100 PCIe 40GB", ["NVIDIA A100-PCIE-40GB"]),
        ("H200 141GB", ["h200", "NVIDIA H200"]),
        ("H20 96GB", ["NVIDIA H20"]),
        ("GH200 96GB", ["NVIDIA GH200 480GB"]),
        ("GB200 186GB", ["gb200 nvl72"]),
        ("4090 PCIe 24GB", ["NVIDIA GeForce RTX 4090", "rtx4090"]),
    ],
)
def test_usual_spellings(name, spellings):
    assert {read_card(each).name for each in spellings} == {name}


def test_each_card_is_found_by_its_own_name():
    assert [read_card(card.name) for card in CARDS] == list(CARDS)


def test_figures_of_ones_own():
    assert read_card("h100, Node=4, network=12.5") == Card("H100 80GB", 78.5, 989, 3350, 450, 12.5, 4)
    own = "MI300X,memory=190,tflops=1300,bandwidth=5300,link=448,network=50,node=8"
    assert read_card(own) == Card("MI300X", 190, 1300, 5300, 448, 50, 8)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("V100", "V100 is not known. The known cards are A100 80GB, .* Give your own as --gpu memory="),
        ("H100 40GB", "is not known"),
        ("A100,H100", "is not known"),
        ("RTX A1000", "is not known"),
        ("", "is not known"),
        ("memory=32,tflops=125", "lacks bandwidth, link, network, node"),
        ("H100,speed=1", "no figure called speed"),
        ("H100,memory=nan", "memory=nan is not valid"),
        ("H100,node=0", "node=0 is not valid"),
    ],
)
def test_refusals(written, message):
    with pytest.raises(UserError, match=message):
        read_card(written)
