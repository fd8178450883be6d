"""Questions and benchmarks. The locator and the answering model are scripted, but for the options' losses."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor

from megatron_patch.data.record import Slot
from megatron_patch.errors import UserError
from megatron_patch.inference.chat_model import open_chat_model
from megatron_patch.search.searching.answering import Answerer
from megatron_patch.search.searching.benchmark import read_cases
from megatron_patch.search.searching.results import FOUND, GAP, LINE, TILE, WIDTH, draw_search, verdict
from megatron_patch.search.searching.run import Searcher, run_benchmark
from megatron_patch.search.searching.settings import REFUSAL, SearchSettings, wanted_objects
from tests.data.samples import picture
from tests.inference.peers import message, processed, read_lines
from tests.models.tuning.peers import load
from tests.search.scripted import CUP, Scripted, ruled_image, write_case

HAT = (100, 50, 10, 10)


@pytest.fixture(scope="module")
def scene():
    return ruled_image(1000, 800)


@pytest.fixture
def searcher():
    model = Scripted({"cup": (CUP, 10), "hat": (HAT, 0)}, sees_up_to=250)
    return Searcher(model.locate, model.ask, SearchSettings())


class Shortsighted:
    """Asks for the word before the question mark, unless that is "sky". It says "red" only when it is given a crop."""

    def __init__(self):
        self.shown = []

    def ask(self, images, *parts, max_new_tokens):
        self.shown.append((images, parts))
        name = parts[0].partition("?")[0].split()[-1]
        return "red" if len(images) > 1 else "blue" if name == "sky" else f"{REFUSAL} {name}."

    def losses(self, images, parts, options):
        return [float(option != ("red" if len(images) > 1 else "blue")) for option in options]


def test_the_crop_goes_back_in_with_its_place(scene, searcher):
    reply = Answerer(model := Shortsighted(), "tuned").reply(scene, "Which Cup?", [], searcher.within(scene))
    assert (reply.answer, [search.name for search in reply.searches]) == ("red", ["cup"])
    first, ((whole, crop), parts) = model.shown
    assert first == ([scene], ("Which Cup?",)) and whole is scene
    place = " at location [0.850,0.750,0.870,0.760].\nWhich Cup?"  # 100 pixels of padding lie above the image
    assert parts == ("Additional visual information to focus on: cup ", Slot("image"), place)
    assert crop == scene.crop((848, 649, 872, 661)).resize((448, 224))


def test_an_answer_needs_no_search_and_a_failed_search_gives_its_best_box(scene, searcher):
    answerer, find = Answerer(Shortsighted()), searcher.within(scene)
    reply = answerer.reply(scene, "Which sky?", [], find)
    assert (reply.answer, reply.searches) == ("blue", [])
    reply = answerer.reply(scene, "Which dog?", ["blue", "red"], find)
    assert (reply.answer, reply.losses, reply.searches[0].success) == ("red", [1, 0], False)


@pytest.mark.parametrize(
    ("reply", "protocol", "names"),
    [
        (f"{REFUSAL} red cup, The dog's hat.", "tuned", ["red cup", "the dog's hat"]),
        (f"{REFUSAL}\n1. cup\n2. hat\n- cup\n\nI hope this helps.", "told", ["cup", "hat"]),
        ("The cup, and the hat, are red.", "told", []),
        ("The objects are: cup, and hat", "always", ["cup", "hat"]),
        (REFUSAL, "told", []),
    ],
)
def test_the_names_in_a_reply(reply, protocol, names):
    assert wanted_objects(reply, protocol) == names


def test_the_losses_of_options_equal_transformers(noisy_models):
    folder, images = noisy_models("qwen2_5_vl"), [picture(120, 60), picture(60, 90, seed=1)]
    chat, model = open_chat_model(str(folder), torch.float32, torch.device("cpu")), load(folder)

    def loss(option):
        messages = [message("user", "image", "See ", "image", " here?"), message("assistant", option)]
        _, inputs = processed(folder, messages, prompt=False, images=images)
        labels, answer = torch.full_like(inputs["input_ids"], -100), slice(-len(option) - 2, -1)  # with its end token
        labels[:, answer] = inputs["input_ids"][:, answer]
        return model(**inputs, labels=labels).loss.item()

    options = ["red", "a longer one"]
    losses = chat.losses(images, ["See ", Slot("image"), " here?"], options)
    assert losses == pytest.approx(list(map(loss, options)), rel=1e-5)


def test_options_are_compared_on_the_same_image_when_a_long_one_shrinks_it(noisy_models):
    keys = ["data.seq_length=220"]
    chat = open_chat_model(str(noisy_models("qwen2_5_vl")), torch.float32, torch.device("cpu"), settings=keys)
    images, options, given = [picture(400, 300)], ["red", "a longer one " * 8], []
    chat.model.register_forward_pre_hook(lambda _, __, arguments: given.append(arguments), with_kwargs=True)
    alone = [chat.losses(images, ["Which?"], [option])[0] for option in options]
    together = chat.losses(images, ["Which?"], options)
    patches = [len(arguments["pixel_values"]) for arguments in given]
    assert patches[0] > patches[1] == patches[2] == patches[3] and together[1] == alone[1]
    short, long = (chat.inputs.tokenizer.decode(arguments["input_ids"][0]) for arguments in given[2:])
    assert short == long.replace(options[1], options[0])


def test_the_drawing_has_the_box_and_the_heat_in_their_places(scene, searcher):
    result = searcher.within(scene)("Cup")
    assert verdict(result) == "cup: found at [850, 650, 870, 660], confidence 0.90, in 3 patches."
    sheet = np.asarray(draw_search(Image.new("RGB", scene.size), result))
    top, scale = LINE + 2 * GAP, WIDTH * 3 // 4 / 800
    rows, columns = (sheet[top : top + round(800 * scale), GAP:] == ImageColor.getrgb(FOUND)).all(2).nonzero()
    assert [columns.mean() / scale, rows.mean() / scale] == pytest.approx([860, 655], abs=1)
    red, green, _ = np.moveaxis(sheet[:, GAP : GAP + TILE].astype(int), 2, 0)  # the first patch's column
    rows, columns = (red - green > 60).nonzero()
    first_row = len(sheet) - 2 * GAP - TILE
    assert [columns.mean(), rows.mean() - first_row] == pytest.approx([0.860 * TILE, 0.655 * TILE], abs=1)


def test_the_four_figures_of_a_benchmark(scene, searcher, tmp_path):
    direct, relative = tmp_path / "bench/direct_attributes", tmp_path / "bench/relative_position"
    write_case(direct, "found", scene)
    write_case(direct, "misplaced", scene, question="Which sky?", options=["blue", "red"], bbox=[[858, 650, 20, 10]])
    write_case(relative, "two", scene, target_object=["hat", "dog"], bbox=[HAT, [0, 0, 1, 1]])
    write_case(relative, "damaged", scene.resize((9, 9)))
    (relative / "damaged.png").write_text("no picture")
    write_case(relative, "boxless", scene.resize((9, 9)), bbox=[])

    printed = run_benchmark(searcher, Answerer(Shortsighted()), *read_cases(tmp_path / "bench"), tmp_path / "out")
    summary, lines = json.loads((tmp_path / "out/summary.json").read_text()), read_lines(tmp_path / "out/results.jsonl")
    # The hat leaves no heat, so it is the first patch of the third level. The dog's box is right, but it is a guess.
    assert [[target["path_length"] for target in line["targets"]] for line in lines] == [[3], [3], [6, 1]]
    assert [" ".join(line.split()) for line in printed[1:4]] == [
        "direct_attributes 2 50.0% 100.0% 1 2 50.0% 3",
        "relative_position 1 0.0% 100.0% 1 2 50.0% 6",
        "overall 3 33.3% 100.0% 2 4 50.0% 4.5",
    ]
    assert summary["overall"]["accuracy_without_search"] == pytest.approx(1 / 3)
    assert "boxless.json" in summary["left_out"][0] and "damaged.png" in summary["left_out"][1]


def test_a_question_that_the_model_refuses_and_a_folder_without_its_images_are_listed(searcher, tmp_path):
    class Refusing(Shortsighted):
        def losses(self, images, parts, options):
            if "endless" in options:
                raise UserError("Too long.")
            return super().losses(images, parts, options)

    write_case(tmp_path / "bench/one", "a", picture(9, 9), options=["endless", "red"])
    write_case(tmp_path / "bench/one", "b", picture(9, 9))
    write_case(tmp_path / "bench/two", "c", picture(9, 9))
    (tmp_path / "bench/two/c.png").unlink()
    run_benchmark(searcher, Answerer(Refusing()), *read_cases(tmp_path / "bench"), tmp_path / "out", pictures=0)
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    imageless, refused = summary["left_out"]
    assert "c.json: 0 image(s)" in imageless and refused.endswith("a.png: Too long.")
    assert summary["overall"]["questions"] == 1


def test_a_model_that_cannot_tell_the_options_apart_gets_chance(scene, searcher, tmp_path):
    write_case(tmp_path / "bench", "a", scene, options=list("abcd"))
    run_benchmark(searcher, Answerer(Shortsighted()), *read_cases(tmp_path / "bench"), tmp_path / "out", pictures=0)
    assert read_lines(tmp_path / "out/results.jsonl")[0]["correct_with_search"] == 0.25


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"options": ["one"]}, "1 option"), ({"bbox": [[1, 2, 0, 4]]}, "width, height"), ({"question": ""}, "question")],
)
def test_a_faulty_question_is_named(tmp_path, fields, message):
    write_case(tmp_path, "a", picture(9, 9), **fields)
    with pytest.raises(UserError, match=f"a.json.*{message}"):
        read_cases(tmp_path)
