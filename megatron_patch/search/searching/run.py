"""What the `search` command does with its models. Each function writes a folder, and returns lines to print."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from PIL import Image

from megatron_patch.errors import UserError, printable
from megatron_patch.files import staged_folder, write_json, writing
from megatron_patch.inference.outputs import json_lines, progress
from megatron_patch.inference.pictures import read_picture
from megatron_patch.search.searching.algorithm import Ask, Locate, SearchResult, search
from megatron_patch.search.searching.answering import Answerer
from megatron_patch.search.searching.benchmark import Case, run_case, summarise, table
from megatron_patch.search.searching.results import reply_json, save_pictures, search_json, verdict
from megatron_patch.search.searching.settings import SearchSettings

logger = logging.getLogger(__name__)

RESULT, SUMMARY, LINES = "result.json", "summary.json", "results.jsonl"


@dataclass(frozen=True)
class Searcher:
    locate: Locate
    ask: Ask
    settings: SearchSettings

    def within(self, image: Image.Image) -> Callable[[str], SearchResult]:
        """Searches once for each name. A locator is trained on names in lower case."""
        once = functools.cache(lambda name: search(image, name, self.locate, self.ask, self.settings))
        return lambda name: once(name.strip().lower())


def find_objects(searcher: Searcher, image: Image.Image, names: Sequence[str], out: Path) -> list[str]:
    results = list(map(searcher.within(image), names))
    with staged_folder(out) as folder:
        save_pictures(image, results, folder)
        write_json(folder / RESULT, {"searches": list(map(search_json, results))})
    return list(map(verdict, results))


def answer_question(
    searcher: Searcher,
    answerer: Answerer,
    image: Image.Image,
    question: str,
    options: Sequence[str],
    names: Sequence[str],
    out: Path,
) -> list[str]:
    reply = answerer.reply(image, question, options, searcher.within(image), names)
    with staged_folder(out) as folder:
        save_pictures(image, reply.searches, folder)
        write_json(folder / RESULT, reply_json(question, options, reply))
    searches = list(map(verdict, reply.searches)) or ["The model asked for no search. --object names what to find."]
    ranking = [f"{loss:8.4f}  {option}" for loss, option in sorted(zip(reply.losses, options, strict=True))]
    return [*searches, *ranking, f"Answer: {reply.answer}"]


def run_benchmark(
    searcher: Searcher,
    answerer: Answerer,
    cases: Sequence[Case],
    faults: Sequence[str],
    out: Path,
    *,
    given_objects: bool = False,
    pictures: int = 8,
) -> list[str]:
    """`faults` say why other questions were left out. The summary is written last, and only by a whole run."""
    lines, faults = [], list(faults)
    with json_lines(out / LINES) as write:
        for number, case in enumerate(progress(cases, "Questions", len(cases)), 1):
            try:
                image = read_picture(case.image, any_aspect=True)
                find = searcher.within(image)
                lines.append(run_case(case, image, answerer, find, given_objects))
            except UserError as error:
                faults.append(printable(str(error) if str(case.image) in str(error) else f"{case.image}: {error}"))
                logger.warning("%s", faults[-1])
                continue
            write(lines[-1])
            if number <= pictures:
                with writing(out):
                    save_pictures(image, [find(name) for name, _ in case.targets], out, f"question-{number}-")
        if not lines:
            raise UserError(f"No question could be asked. {faults[-1]}")
    method = {"protocol": answerer.protocol, "given_objects": given_objects, "settings": asdict(searcher.settings)}
    summary = summarise(lines)
    write_json(out / SUMMARY, {**summary, **method, "left_out": faults})
    printed = table(summary)
    if faults:
        printed.append(f"\nLeft out: {len(faults)}, listed in {SUMMARY}. {faults[0]}")
    return printed
