from types import SimpleNamespace

import numpy as np
import pytest

from megatron_patch import register_metric
from megatron_patch.errors import UserError
from megatron_patch.inference.choices import choice_accuracy, chosen_option, options_in
from megatron_patch.inference.matching import anls, normalized_match, relaxed_accuracy
from megatron_patch.inference.questions import Question
from megatron_patch.inference.scoring import Answered, choose_metrics, judge, means
from megatron_patch.registry import METRICS

OPTIONS = dict(zip("ABCD", ["red", "dark red", "vitamin C", "5"], strict=True))
QUESTION = "Which?\n" + "\n".join(f"{letter}. {text}" for letter, text in OPTIONS.items()) + "\nAnswer with a letter."


# As anls 0.0.2 and lmms-eval 0.7.3's `relaxed_correctness` score them.
@pytest.mark.parametrize(
    ("answer", "reference", "similarity", "is_close"),
    [
        ("The Dog.", "the dog", 0.875, False),
        ("The Dog", "the dog", 1, True),
        ("dog", "the dog", 0, False),
        ("two", "2", 0, False),
        ("abcd", "abxy", 0, False),
        ("", "x", 0, False),
        ("", "", 1, True),
        ("5%", "0.05", 0, True),
        ("5%", "5", 0, False),
        ("12.4%", "12%", 0.6, True),
        ("105", "100", 2 / 3, True),
        ("105.1", "100", 0, False),
        ("-5", "5", 0, False),
        ("0.0", "0", 0, False),
        ("1,000", "1000", 0.8, False),
        ("  New   YORK ", "new york", 1, False),
    ],
)
def test_anls_and_relaxed_accuracy(answer, reference, similarity, is_close):
    row = Answered(answer, ["something else", reference])
    assert (anls(row), relaxed_accuracy(row)) == (pytest.approx(similarity), is_close)


def test_the_normalised_match_keeps_signs_and_operators():
    def matches(pairs):
        return [
            pair for pair in pairs.split(" | ") if normalized_match(Answered(pair.split("~")[0], pair.split("~")[1:]))
        ]

    assert not matches(
        "-5~5 | 2,5~25 | x+y~x-y | a>b~a<b | a-b~-b | 1/2~1-2 | (x+y)*z~x+y*z | 5%~5 | .5~5 | ~the | x!=y~x=y"
    )
    assert not matches("A, C~C | A B C~B C | A or C~or C | 2-sin(x)~2 sin(x) | xy-1~xy 1 | ~? | - 5~5 | 3:4~3 4")
    assert not matches("dy/dx~dy dx | f'(x)~f(x) | x*y*z~xyz | 1-cos x~1 cos x | - sin x~sin x | ax-b~ax b")
    equal = "The two Dogs!~2 dogs | 1,000.~1000 | T-shirt~t shirt | dont~don\u2019t | \u22125~-5 | x + y~x+y"
    equal += " | (A)~a | U.S.~us | black/white~black white | - cat~cat | 'cat'~cat | \u2018cat\u2019~cat | cat:~cat"
    equal += " | **Yes**~yes | 猫。~猫 | 「猫」~猫 | a t-shirt~t shirt | 2-year-old~2 year old | covid-19~covid 19"
    equal += " | wi-fi~wi fi | A, C~a c | * A dog~dog | Total: 5~total 5 | cat\u2026~cat | the 'cat'~cat | ?~?"
    assert matches(equal) == equal.split(" | ")


def test_the_option_that_an_answer_picks():
    as_mmmu = {
        "A": ["A is right"],
        "B": ["B", "The answer is B.", "B. dark red", "Either A or B", "Option B", "答案是B"],
        "C": ["Answer: (C)", "It is vitamin C"],
        "D": ["**Answer:** D", "I think it is D", "Not (A) but (D)"],
    }
    where_mmmu_guesses = {
        "B": ["(b)", "b.", "**B**", "The answer is b", "Dark red."],
        "D": ["five", "\\boxed{D}"],
        None: ["", "E", "No idea", "-5", "It is -5"],
    }
    where_mmmu_says_a = {
        "B": ["B) A dark one", "It is surely the dark red one", "The answer is B, since (A) is too light"],
        None: ["A dog", "DNA test"],
    }
    for cases in (as_mmmu, where_mmmu_guesses, where_mmmu_says_a):
        expected = {answer: letter for letter, answers in cases.items() for answer in answers}
        assert {answer: chosen_option(answer, OPTIONS) for answer in expected} == expected


def test_a_reference_is_a_letter_or_an_options_text():
    for reference in ("B", "dark red", "B. dark red", "Answer: B"):
        assert [choice_accuracy(Answered(each, [reference], QUESTION)) for each in ("(b)", "red", "?")] == [1, 0, 0]
    assert choice_accuracy(Answered("It is B.", ["B"], "The options are in the picture.")) == 1
    assert choice_accuracy(Answered("blue", ["blue"], QUESTION)) is None
    assert choice_accuracy(Answered("Vitamin B", ["Vitamin B"], "Which vitamin?")) is None


@pytest.mark.parametrize(
    "question",
    [
        "Which? A. cat B. dog C. bird",
        "Which?\nOptions: A. cat\nB. dog\nC. bird\nAnswer with (A) or (B) or (C) alone.",
        "Which? Options: (A) cat, (B) dog, (C) bird. Answer with a letter.",
        "Which?\r\nA: cat  B: dog\r\nC: bird",
        "Like A. this B. that\nWhich?\nA) cat\nB) dog\nC) bird",
    ],
)
def test_options_may_share_a_line(question):
    assert options_in(question) == {"A": "cat", "B": "dog", "C": "bird"}


def test_several_letters_are_a_set():
    def scores(reference, answers, question=QUESTION):
        return [choice_accuracy(Answered(answer, [reference], question)) for answer in answers]

    for reference in ("A, B", "AB", "red and dark red"):
        assert scores(reference, ["B, A", "A B", "(A)(B)", "The answer is A and B.", "A. red\nB. dark red"]) == [1] * 5
        assert scores(reference, ["A", "B", "A, B, D"]) == [0] * 3
    assert scores("D", ["A, B, C, D", "D, 5"]) == [0, 1]
    assert scores("A, C", ["C, A", "C"], "See the picture.") == [1, 0]
    assert scores("C", ["AB", "A, B", "A and B"], "Type?\nA. O\nB. Both (A) and (C) here\nC. AB") == [1, 0, 0]


def test_names():
    assert choose_metrics(["ANLS", "CIDEr-D, bleu4", "Relaxed-Accuracy", "anls"]) == (
        "anls",
        "cider_d",
        "bleu_4",
        "relaxed_accuracy",
    )
    with pytest.raises(UserError, match=r"no metric 'ansl'\. Did you mean anls\?"):
        choose_metrics(["ansl"])
    for name in ("loss", "My Score", "anls"):
        with pytest.raises(UserError, match=name):
            register_metric(name, len)


def test_chosen_metrics_and_a_plugins_join_the_line_and_the_means(monkeypatch):
    def judged(answer, metrics):
        question = Question(None, [("dark red",)])
        return {"answer": answer} | judge(
            answer, QUESTION, question, [], SimpleNamespace(write=lambda parts, _: parts), metrics
        )

    monkeypatch.setattr(METRICS, "_entries", dict(METRICS))
    register_metric("brevity", lambda row: np.float32(1 / len(row.answer)) if row.answer else "none", title="Brevity")
    assert list(judged("B", ())) == ["answer", "references", "exact_match", "normalized_match"]
    metrics = choose_metrics(["brevity", "choice", "rouge_l"])
    scores = means([judged(answer, metrics) for answer in ("B", "dark red")], metrics)
    assert scores[2:] == [("Choice accuracy", 100, 2), ("ROUGE-L", 50, 2), ("Brevity", 56.25, 2)]
    with pytest.raises(UserError, match="brevity gave 'none'"):
        judged("", metrics)
