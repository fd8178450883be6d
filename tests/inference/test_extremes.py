"""Flags at the ends of their ranges give the right result, or a refusal."""

import pytest
import torch

from megatron_patch.inference.chat_model import samplers
from megatron_patch.inference.decoding import Decoding
from tests.data.samples import exchange, tiny_folder
from tests.inference.peers import read_lines
from tests.inspection.pages import write_rows

HUGE = [10**18, 10**400]


@pytest.fixture
def answers(command, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [exchange(question, "A") for question in ("Why?", "Where to?", "Who?")])

    def run(flags=""):
        words = f"--data rows.jsonl --overwrite --max-new-tokens 3 {flags}".split()
        assert "Answered 3 of 3" in command("generate", tiny_folder(), *words)
        return read_lines(tmp_path / "answers.jsonl")

    return run


def test_the_limits_of_sampling_are_greedy_and_huge_counts_mean_all(answers):
    greedy = answers()
    for flags in (
        f"--temperature 1e-45 --limit {HUGE[0]} --batch-size {HUGE[0]} --top-k {HUGE[0]}",
        f"--temperature 5e-324 --limit {HUGE[1]} --batch-size {HUGE[1]} --seed {-HUGE[1]} --top-k {HUGE[1]}",
        "--temperature 1e308 --top-k 1",
        "--temperature 1e308 --top-p 1e-320",
    ):
        assert answers(flags) == greedy, flags[:50]


@pytest.mark.parametrize("temperature", [0.5, 2.0, 1e308])
def test_tokens_are_drawn_by_their_chances(temperature):
    scores, keys = torch.tensor([1.0, -torch.inf, 0.0, -1.0]), list(map(str, range(2000)))
    drawn = samplers(Decoding(temperature=temperature), keys, "cpu")(None, scores.expand(len(keys), -1)).argmax(-1)
    chances = (scores.double() / temperature).softmax(-1)
    assert (drawn.bincount(minlength=4) / len(keys) - chances).abs().max() < 0.04


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"generate MODEL --prompt Q --max-new-tokens {HUGE[0]}", "exceeds the model's context"),
        ("generate MODEL --prompt Q --temperature nan", "--temperature nan is not valid"),
        ("generate MODEL --prompt Q --temperature inf", "--temperature inf is not valid"),
        ("generate MODEL --prompt Q --repetition-penalty nan", "repetition-penalty"),
        ("generate MODEL --prompt Q --repetition-penalty 1e-45", "repetition-penalty"),
        ("generate MODEL --prompt Q --repetition-penalty 1e39", "repetition-penalty"),
        (f"caption MODEL a.png --point 1,1 --beams {HUGE[0]}", "at most 256"),
        ("search MODEL a.png --object cup --cue-threshold inf", "finite"),
        ("search MODEL a.png --object cup --max-zoom nan", "finite"),
        ("generate MODEL --prompt Q --metric anls", "are for --data"),
        (f"index tars --workers {HUGE[0]}", "--workers"),
    ],
)
def test_refusals(command, capsys, words, message):
    outcome = command(*words.replace("MODEL", str(tiny_folder())).split())
    assert message in (capsys.readouterr().err if outcome == 2 else outcome)


@pytest.mark.parametrize("count", HUGE, ids=["1e18", "1e400"])
def test_inspect_looks_at_all_of_a_huge_count(command, tmp_path, count):
    write_rows(tmp_path / "rows.jsonl", [exchange("Q", "A")] * 3)
    words = ("inspect", "rows.jsonl", "--model", tiny_folder(), "--overwrite")
    usual = command(*words, "data.workers=0"), (tmp_path / "inspect.html").read_text()
    printed = command(*words, "--samples", count, "--show", count, "data.workers=40")
    assert (printed, (tmp_path / "inspect.html").read_text()) == usual
