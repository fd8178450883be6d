import random
import shutil
import subprocess
from pathlib import Path

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer import ptbtokenizer

from megatron_patch.inference.metrics import score, tokenize

SENTENCES = [
    "A man's black-and-white dog isn't running; it's sitting!",
    'The sign says "No. 1 Main St." (in red) & costs $3.50, or 1,000 yen...',
    "Two kids' toys -- they're on/off at 3:30 p.m. in the U.S. 100% of the time?",
    "Mr. O'Neil cannot see the caf\u00e9\u2019s \u201cmenu\u201d at 5 o'clock",
    "a 2-year-old wearing t-shirt #7 from the '80s , with a .5 inch hole.the end",
    "I'm gonna say: 'snowboarder' won't do, can't do",
]


@pytest.mark.parametrize(("count", "longest"), [(1, 9), (40, 3), (40, 9), (40, 25)])
def test_scores_equal_pycocoevalcap(count, longest):
    rng = random.Random(longest)

    def sentence(least, most):
        return " ".join(rng.choices(["a", "red", "dog", "on", "the", "sofa"], k=rng.randint(least, most)))

    candidates = [sentence(0, longest) for _ in range(count)]
    references = [[sentence(1, 12) for _ in range(rng.randint(1, 4))] for _ in range(count)]
    given = (dict(enumerate(references)), {number: [text] for number, text in enumerate(candidates)})
    expected = [Cider().compute_score(*given)[0], *Bleu().compute_score(*given)[0], Rouge().compute_score(*given)[0]]

    scores = score([f"{text.title()}." for text in candidates], references)
    assert list(scores) == ["CIDEr-D", "BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "ROUGE-L"]
    assert list(scores.values()) == pytest.approx([100 * value for value in expected], rel=1e-8)


def test_empty_texts_score_nothing():
    assert set(score(["", "?"], [["a dog"], ["..."]]).values()) == {0}


@pytest.mark.skipif(not shutil.which("java"), reason="the benchmark's tokenizer needs Java")
def test_tokens_equal_the_benchmarks():
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    command = ["java", "-cp", jar, "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    lines = subprocess.run(command, input="\n".join(SENTENCES), capture_output=True, encoding="utf-8").stdout
    lines = lines.replace("-lrb-", "(").replace("-rrb-", ")").splitlines()
    expected = [[word for word in line.split() if word not in ptbtokenizer.PUNCTUATIONS] for line in lines]
    assert list(map(tokenize, SENTENCES)) == expected
