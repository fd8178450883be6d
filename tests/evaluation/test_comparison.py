import json

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from scipy import stats

from megatron_patch.evaluation.comparison import Evaluated, compare
from megatron_patch.evaluation.intervals import agresti_min


def model(name="m", dataset="d", **columns):
    rows = zip(*(each.tolist() if isinstance(each, np.ndarray) else each for each in columns.values()), strict=True)
    lines = [dict(zip(columns, values, strict=True)) for values in rows]
    return Evaluated(name, [{"dataset": dataset, "source": "s", "row": row} | line for row, line in enumerate(lines)])


def change(measure, *models):
    figures = compare(models, [] if measure.startswith("eval_") else [measure]).to_json()["models"][-1]
    return figures["differences"][measure]


def test_the_table():
    base = model("base", loss=[2, 9, 1], labels=[1, 3, 1], correct=[0, 1, 1], anls=[0, 0.5, 0.6])
    tuned = model("tuned", loss=[1, 3, 1], labels=[1, 3, 1], correct=[0, 1, 1], anls=[1, 0.7, 0.6])
    assert str(compare([base], ["anls"])).splitlines() == [
        "Model    Loss  Token accuracy   ANLS",
        "base   2.4000           40.00  36.67",
        "Rows        3               3      3",
    ]
    lines = [line.split() for line in str(compare([base, tuned], ["anls"])).splitlines()]
    assert lines[2:4] == [["tuned", "1.0000", "40.00", "76.67"], ["difference", "-1.4000", "+0.00", "+40.00"]]
    assert lines[4][-3:] == ["-91.45", "to", "+100.00"]  # 40 ± 4.303 * 52.92 / √3, but no score gains more than all
    assert change("eval_loss", base, tuned)["interval"][0] < -1


def test_a_mean_gets_the_paired_t_interval():
    before, after = np.random.default_rng(0).random((2, 20))
    found = change("anls", model(anls=before), model(anls=after))
    assert found["interval"] == pytest.approx(stats.ttest_rel(after, before).confidence_interval())


def test_a_loss_gets_the_interval_of_scipys_bootstrap():
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 50, 400)
    before = labels * rng.gamma(4, 0.5, 400)
    after = before * rng.normal(0.9, 0.1, 400)
    found = change("eval_loss", *(model(loss=each, labels=labels, correct=labels) for each in (before, after)))
    expected = stats.bootstrap(
        (after - before, labels), lambda x, n, axis: x.sum(axis) / n.sum(axis), paired=True, n_resamples=4000, rng=rng
    )
    assert found["difference"] == pytest.approx((after - before).sum() / labels.sum())
    assert found["interval"] == pytest.approx(expected.confidence_interval, abs=0.1 * expected.standard_error * 2)


@pytest.mark.parametrize(("rows", "gain", "loss"), [(10, 0.1, 0), (30, 0.05, 0), (30, 0.3, 0.1), (60, 0.02, 0.02)])
def test_right_or_wrong_is_covered_even_if_few_rows_change(rows, gain, loss):
    outcomes = [(up, down, rows - up - down) for up in range(rows + 1) for down in range(rows + 1 - up)]
    ends = np.array([agresti_min(up, down, rows) for up, down, _ in outcomes])
    chances = stats.multinomial.pmf(outcomes, rows, [gain, loss, 1 - gain - loss])
    assert chances[(ends[:, 0] <= gain - loss) & (gain - loss <= ends[:, 1])].sum() > 0.94


def test_the_published_example_of_agresti_and_min():
    before, after = [0] * 16 + [1] * 8 + [1] * 53 + [0] * 9, [1] * 16 + [0] * 8 + [1] * 53 + [0] * 9
    assert change("choice", model(choice=before), model(choice=after))["interval"] == pytest.approx(
        [-0.019, 0.201], abs=5e-4
    )


def test_few_rows_prove_nothing_and_a_model_equals_itself():
    assert change("anls", model(anls=[0.6]), model(anls=[0.9]))["interval"] is None
    assert change("anls", model(anls=[0.6, 0.7]), model(anls=[0.8, 0.9]))["interval"] is None
    assert change("anls", model(anls=[0.6, 0], answer="ab"), model(anls=[0.6, 0], answer="ac"))["interval"] is None
    low, high = change("choice", model(choice=[0, 0]), model(choice=[1, 1]))["interval"]
    assert low < 0 and high == 1
    same = model(choice=[0, 1, 1], answer="ABC")
    assert change("choice", same, same) == {"difference": 0, "interval": [0, 0]}
    assert change("choice", same, model(choice=[0, 1, 1], answer="DBC"))["interval"][1] > 0


def test_rows_that_a_model_lacks_count_for_none_and_are_named():
    first = model("a", choice=[1, 0, 0, 1, None])
    second = model("b", choice=[1, None, 1, None, None], error=[None, "too_long", None, "bad_image", None])
    comparison = compare([first, second], ["choice"])
    assert [each["choice"] for each in comparison.to_json()["models"]] == [0.5, 1]
    assert "b has no full result for 2 of 5 rows (too_long: 1, bad_image: 1)" in str(comparison)
    assert "Choice accuracy applies to only 4 of the 5 rows" in str(comparison)
    assert "Choice accuracy leaves out 2 of 4 rows for every model" in str(comparison)


def test_losses_over_other_labels_or_not_finite_have_no_difference():
    def losses(name, loss, labels):
        return model(name, loss=loss, labels=labels, correct=[1, 1])

    comparison = compare([losses("a", [1, 1], [2, 3]), losses("b", [1, 1], [3, 2]), losses("c", [1, np.nan], [2, 3])])
    _, other, diverged = json.loads(json.dumps(comparison.to_json(), allow_nan=False))["models"]
    assert other["differences"]["eval_loss"]["difference"] is None and diverged["eval_loss"] is None
    assert [note[:24] for note in comparison.notes] == ["b has other label counts"]


def test_each_dataset_has_its_figures_and_rows_of_one_name_stay_apart():
    namesakes = model(dataset="x", row=[0, 0, 1], loss=[1, 2, 3], labels=[1, 1, 2], correct=[1, 1, 1], anls=[1, 1, 0])
    other = model(dataset="y", row=[None, None], id="pq", loss=[4, 4], labels=[1, 2], correct=[0, 0])
    comparison = compare([Evaluated("m", [*namesakes.lines, *other.lines])], ["anls"])
    (figures,) = comparison.to_json()["models"]
    assert (figures["eval_loss"], figures["anls"], figures["rows"]["eval_loss"]) == (2, 2 / 3, 5)
    assert [each["eval_loss"] for each in figures["datasets"].values()] == [1.5, 8 / 3]
    assert "y m 2.6667 0.00 Rows 2 2 0" in " ".join(str(comparison).split())


def test_a_task_without_a_loss_for_each_row_shows_its_overall_loss():
    lines, counts = model(loss=[None] * 2, labels=[0, 0]).lines, {"eval_samples": 2, "eval_labelled_tokens": 9}
    printed = str(
        compare([Evaluated(name, lines, counts | {"eval_loss": loss}) for name, loss in (("a", 4), ("b", 3))])
    )
    assert "a 4.0000 b 3.0000 difference -1.0000 95% interval n/a Rows 2" in " ".join(printed.split())
    assert "none of the rows" not in printed


def test_caption_scores_are_of_the_whole_set_with_each_pictures_references_pooled():
    rng = np.random.default_rng(0)
    words = ["red", "dog", "on", "sofa", "cat"]
    first, second, *references = ([" ".join(rng.choice(words, 7)) for _ in range(30)] for _ in range(4))
    rows = {"references": [[text] for own in references for text in own], "captioned": list(map(str, range(30))) * 2}
    models = [model(answer=answers * 2, **rows) for answers in (first, second)]
    figures = compare(models, ["bleu_4", "cider_d"]).to_json()["models"][1]
    wanted = dict(enumerate(map(list, zip(*references, strict=True))))
    given = [{number: [text] for number, text in enumerate(answers)} for answers in (first, second)]
    assert figures["bleu_4"] == pytest.approx(Bleu().compute_score(wanted, given[1])[0][3])
    before, after = (Cider().compute_score(wanted, each)[1] for each in given)
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert figures["differences"]["cider_d"]["interval"] == pytest.approx(expected)
