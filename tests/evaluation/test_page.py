import itertools
import re

import numpy as np
from PIL import Image

from megatron_patch.data.media.errors import MediaError
from megatron_patch.evaluation import page as pages
from megatron_patch.evaluation.comparison import Evaluated
from megatron_patch.evaluation.page import write_page
from megatron_patch.inference.guarding import PAGE_MARK
from tests.browser import needs_browser, opened
from tests.inspection.pages import MARKUP, Page


def model(name, scores, losses=None, labels=2, **fields):
    lines = [
        {"dataset": "d", "source": "rows.jsonl", "row": row, "loss": loss, "labels": labels, "correct": 1}
        | {"question": "Q", "references": ["R"], "answer": f"{name} says {row}", "anls": score, **fields}
        for row, (score, loss) in enumerate(zip(scores, losses or [1] * len(scores), strict=True))
    ]
    return Evaluated(name, lines)


def outline(path):
    return re.findall(r"(?:Better|Worse): \d+ of \d+|(?<=row )\d+", Page(path).text)


def test_rows_are_ranked_by_the_first_metric_or_by_loss(tmp_path):
    models = [model("old", [0, 0.5, 1, 1], [4, 4, 4, 4]), model("new", [0.6, 1.5, 1, 0], [5, float("nan"), 3, 4])]
    asked, path = [], tmp_path / "new/page.html"
    write_page(path, models, ["anls"], lambda wanted: asked.append(wanted) or (lambda row: asked.append(row) or []))
    assert outline(path) == ["Better: 2 of 4", "1", "0", "Worse: 1 of 4", "3"] and asked == [{0, 1, 3}, 1, 0, 3]
    assert "old 50.00old says 1\nnew 150.00new says 1" in Page(path).text and PAGE_MARK in path.read_bytes()[:1000]
    write_page(path, models, [], lambda _: lambda row: [])
    assert outline(path) == ["Better: 1 of 4", "2", "Worse: 2 of 4", "1", "0"]
    write_page(path, [models[0], model("other", [0] * 4, labels=3)], [], lambda _: lambda row: [])
    assert "No row can be compared" in Page(path).text


def test_the_page_is_bounded_and_survives_a_lost_picture(tmp_path, monkeypatch):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(100, 900, 4), dtype=np.uint8))

    def pictures(row):
        if row == 0:
            raise MediaError("missing_media", "it is gone")
        return itertools.repeat(noise)

    monkeypatch.setattr(pages, "_PICTURE_BYTES", 50_000)
    long = {"question": "q" * 99_999, "references": list(map(str, range(999))), "answer": "\ud800" + "a" * 99_999}
    write_page(
        path := tmp_path / "p.html", [model("a", [0] * 99), model("b", [1] * 99, **long)], ["anls"], lambda _: pictures
    )
    page = Page(path)
    assert path.stat().st_size < 150_000 and {image.width for image in page.images} == {320}
    assert all(text in page.text for text in ("99 of 99 (12 shown)", "it is gone", "first 4 pictures", "no room"))


@needs_browser
def test_in_a_browser_pictures_show_and_text_stays_text(tmp_path):
    text = f'"></dd></title>{MARKUP}<link rel=stylesheet href=x.css>' + "w" * 300
    fields = {"dataset": text, "source": text, "question": text, "references": [text], "answer": text}
    models = [model(f"{text}1", [0, 1], **fields), model(f"{text}2", [1, 0], **fields)]
    colours = [(255, 0, 0), (0, 0, 255)]
    write_page(
        path := tmp_path / "p.html",
        models,
        ["anls"],
        lambda _: lambda row: [Image.new("RGB", (1280, 64), colours[row])],
    )
    with opened(path, tmp_path / "profile") as tab:
        shown = tab.evaluate(
            """[...document.images].map(image => {
                const canvas = new OffscreenCanvas(1, 1).getContext("2d");
                canvas.drawImage(image, 0, 0);
                const colour = canvas.getImageData(0, 0, 1, 1).data;
                return [image.closest("section").className, image.naturalWidth, ...colour];
            })"""
        )
        assert [each[:2] for each in shown] == [["better", 640], ["worse", 640]]
        assert np.allclose([each[2:5] for each in shown], colours, atol=3)
        assert tab.evaluate("[...document.querySelectorAll('dd')].map(each => each.innerText)") == [text] * 8
        assert tab.evaluate("document.querySelectorAll('script, link').length") == 0
        assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert [url for url in tab.requests if not url.startswith("data:")] == [path.as_uri()]
