"""The Markdown files: their links lead somewhere, their keys exist, and the manual stays short."""

import re

from megatron_patch.config.schema import all_keys
from tests.support import ROOT

GENERATED = ROOT / "docs/reference-keys.md"
MANUAL = [ROOT / "README.md", *(page for page in sorted(ROOT.glob("docs/*.md")) if page != GENERATED)]
EXAMPLES = sorted(ROOT.glob("examples/*/README.md"))
MOST_WORDS = 15_000
CODE_BLOCK = re.compile(r"^```.*?^```$", re.DOTALL | re.MULTILINE)
FILE_SUFFIXES = (".json", ".jsonl", ".log", ".md", ".py", ".safetensors", ".sbatch", ".yaml")


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(path):
    """As GitHub makes them from the headings. A folder shows its README."""
    page = path / "README.md" if path.is_dir() else path
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_and_anchor_resolves():
    broken = []
    for page in [*MANUAL, *EXAMPLES, GENERATED, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []


def test_every_key_that_is_named_exists():
    keys = set(all_keys())
    sections = "|".join({key.split(".")[0] for key in keys})
    named = set()
    for page in [*MANUAL, *EXAMPLES]:
        shell = re.findall(r"^```bash$(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
        code = " ".join(shell + re.findall(r"`([^`]+)`", prose(page)))
        # Not part of a path or a longer name, and not a call such as model.generate().
        named.update(re.findall(rf"(?<![\w./-])(?:{sections})\.\w+\b(?!\()", code))
    assert "optimizer.lr" in named
    stored_tensors = {"optimizer.state"}
    unknown = named - keys - stored_tensors
    assert {name for name in unknown if not name.endswith(FILE_SUFFIXES)} == set()


def test_the_manual_is_within_its_word_limit():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= MOST_WORDS
