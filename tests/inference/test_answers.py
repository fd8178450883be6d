"""`generate` against transformers and PEFT. The models are noisy, so any change of the input changes the answer."""

import functools
import shutil

import numpy as np
import peft
import pytest
from transformers.video_utils import VideoMetadata, load_video

from megatron_patch import UserError, load_model
from megatron_patch.errors import printable
from tests.data.families import NATIVE_TEMPLATE, patch
from tests.data.samples import exchange, picture, write_video
from tests.families.internvl.building import original_tensors
from tests.inference.peers import generated, message, read_lines
from tests.inspection.pages import write_rows
from tests.models.tuning.peers import load, write_peft_adapter
from tests.support import edit_json, read_tensors, rewrite_tensors, train

FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "internvl", "smolvlm"]
TOKENS = 10
WIDE, TALL = picture(170, 60), picture(64, 130, seed=1)
FRAMES = [picture(64, 64, seed) for seed in range(4)]
ASK = ("--prompt", "What?", "--image", "wide.png", "--max-new-tokens", TOKENS)
ROWS = [
    exchange("<image>What?", "It", images=["wide.png"]),
    exchange("Only text, of which there is a little more", "Yes"),
    exchange("<image> or <image>?", "Left", images=["tall.png", "wide.png"]),
    exchange("<video>Who?", "Me", videos=[[f"{number}.png" for number in range(4)]], fps=2),
    {"system": "Be brief.", "query": "And?", "history": [["<image>Hi", "Hello"]], "images": ["tall.png"]},
]
VIDEO = {
    "videos": [np.stack(FRAMES)],
    "video_metadata": [VideoMetadata(4, fps=2, duration=2.0, frames_indices=list(range(4)))],
    "do_sample_frames": False,
}
EARLIER = [message("system", "Be brief."), message("user", "image", "Hi"), message("assistant", "Hello")]
ASKED = [
    ([message("user", "image", "What?")], {"images": [WIDE]}),
    ([message("user", ROWS[1]["messages"][0]["content"])], {}),
    ([message("user", "image", " or ", "image", "?")], {"images": [TALL, WIDE]}),
    ([message("user", "video", "Who?")], VIDEO),
    ([*EARLIER, message("user", "And?")], {"images": [TALL]}),
]


@pytest.fixture(autouse=True)
def media(tmp_path):
    for name, image in {"wide": WIDE, "tall": TALL, **dict(enumerate(FRAMES))}.items():
        image.save(tmp_path / f"{name}.png")


@pytest.fixture
def lively(noisy_models):
    return lambda family="qwen2_5_vl": noisy_models(family, num_hidden_layers=2, initializer_range=0.3)


@pytest.fixture
def answer_rows(command, tmp_path):
    def run(model, *arguments, rows=ROWS):
        data = write_rows(tmp_path / "rows.jsonl", rows)
        printed = command("generate", model, "--data", data, "--max-new-tokens", TOKENS, "--overwrite", *arguments)
        assert f"Answered {len(rows)} of {len(rows)} rows" in printed
        return [(line["answer"], line["prompt_tokens"]) for line in read_lines(tmp_path / "answers.jsonl")]

    return run


def expected(model, files, options=None, asked=ASKED):
    return [generated(model, files, messages, TOKENS, options, **media) for messages, media in asked]


def shown(model, files, **options):
    """What the command must print for ASK."""
    return printable(generated(model, files, ASKED[0][0], TOKENS, images=[WIDE], **options)[0]) + "\n"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_equals_transformers_row_by_row(lively, answer_rows, family):
    wanted = expected(load(lively(family)), lively(family))
    assert len({text for text, _ in wanted}) == len(ROWS)
    assert answer_rows(lively(family), "--batch-size", 3) == wanted


@pytest.mark.parametrize(("family", "rows"), [("idefics3", [*ROWS[:3], ROWS[4]]), ("internvl_chat", ROWS)])
def test_a_batch_equals_single_rows_in_the_other_formats(lively, answer_rows, family, rows):
    alone = answer_rows(lively(family), "--batch-size", 1, rows=rows)
    assert answer_rows(lively(family), rows=rows) == alone and len({text for text, _ in alone}) == len(rows)


def test_a_loaded_model_takes_paths_pictures_messages_and_batches(lively, tmp_path):
    wanted = [text for text, _ in expected(load(lively()), lively())]
    ask = functools.partial(load_model(lively()).generate, max_new_tokens=TOKENS)
    assert ask("What?", WIDE) == ask("What?", images=[tmp_path / "wide.png"]) == wanted[0]
    assert ask("Who?", videos=[FRAMES], details=True)["question"] == "<video>Who?"
    assert ask(messages=ASKED[4][0][1:], images=TALL, system="Be brief.") == wanted[4]
    parts = [{"type": "image", "image": TALL}, {"type": "text", "text": " or "}, {"type": "image", "image": WIDE}]
    batch = [
        {"prompt": "What?", "images": [WIDE]},
        ROWS[1]["messages"][0]["content"],
        [{"role": "user", "content": [*parts, {"type": "text", "text": "?"}]}],
        {"prompt": "Who?", "videos": [FRAMES], "fps": 2},
    ]
    assert ask(batch, batch_size=3) == wanted[:4] and ask([]) == []
    for arguments, options, complaint in [
        ((["A", "B"], [WIDE, TALL]), {}, "Give each row"),
        ((["A", {"prompt": "B", "image": "gone.png"}],), {}, "prompt 2: gone.png"),
        (("A", np.zeros((8, 8, 3))), {}, "ndarray"),
        (("A",), {"max_tokens": 1}, "Did you mean max_new_tokens"),
    ]:
        with pytest.raises(UserError, match=complaint):
            ask(*arguments, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_equals_peft(lively, command, tmp_path, family):
    base = lively(family)
    model = write_peft_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "v_proj", "down_proj"])
    assert command("generate", "adapter", *ASK) == shown(model, base) != shown(load(base), base)


def test_the_space_after_smolvlms_header_is_no_part_of_the_answer(noisy_models, command, answer_rows, tmp_path):
    data = write_rows(tmp_path / "train.jsonl", [exchange("<image>What?", "7", images=["wide.png"])] * 2)
    settings = "train.steps=12 train.global_batch_size=2 data.packing=false data.max_tiles=1 optimizer.lr=1e-2"
    train(noisy_models("idefics3"), data, tmp_path / "run", settings)
    assert shown(load(tmp_path / "run/hf"), tmp_path / "run/hf") == " 7\n"
    assert command("generate", "run/hf", *ASK) == "7\n"


@pytest.mark.parametrize("family", ["qwen3_vl", "internvl_chat"])
def test_captions_without_a_template_do_not_depend_on_the_batch(lively, answer_rows, family):
    rows = [{"image": "wide.png", "caption": "A"}, {"videos": [["0.png", "1.png"]], "caption": "B"}, {"text": "Once"}]
    assert answer_rows(lively(family), rows=rows) == answer_rows(lively(family), "--batch-size", 1, rows=rows)


@pytest.fixture
def original(lively, tmp_path):
    """InternVL in OpenGVLab's format, with the weights of the one in transformers' format."""
    folder = shutil.copytree(lively("internvl_chat"), tmp_path / "original")
    rewrite_tensors(folder, lambda _: original_tensors(read_tensors(lively("internvl"))))
    return folder


def test_internvls_original_format(lively, original, answer_rows, tmp_path):
    hermes = NATIVE_TEMPLATE.replace("<|im_end|>\n", "<|im_end|>")
    files = shutil.copytree(lively("internvl"), tmp_path / "files")
    patch(files, {"chat_template.jinja": hermes, "preprocessor_config.json": {"image_std": [0.229, 0.224, 0.225]}})
    asked = [([message("system", "Hi"), *messages], media) for messages, media in ASKED[:2]]
    wanted = expected(load(lively("internvl")), files, asked=asked)
    assert answer_rows(original, "--system", "Hi", rows=ROWS[:2]) == wanted


def test_an_adapter_of_internvls_original_format_keeps_its_tiling(original, chat_shards, answer_rows, tmp_path):
    keys = "train.steps=1 train.global_batch_size=2 lora.rank=4 optimizer.lr=3e-2 data.seq_length=512"
    train(original, chat_shards, run := tmp_path / "run", f"{keys} data.max_tiles=1")
    merged, base = answer_rows(run / "hf", rows=ROWS[:1]), answer_rows(original, "data.max_tiles=1", rows=ROWS[:1])
    assert merged[0][0] != base[0][0] and merged[0][1] == base[0][1]
    assert answer_rows(run / "adapter", rows=ROWS[:1]) == answer_rows(run, rows=ROWS[:1]) == merged


def test_a_repetition_penalty_does_not_count_the_padding(lively, answer_rows):
    model = load(lively())
    wanted = expected(model, lively(), {"repetition_penalty": 3.0})
    assert answer_rows(lively(), "--repetition-penalty", 3) == wanted != expected(model, lively())


def test_sampling_depends_on_the_seed_and_not_on_the_batch(lively, answer_rows):
    def sampled(*arguments):
        return answer_rows(lively(), "--temperature", 2, *arguments, rows=ROWS[:2] * 2)

    first = sampled("--top-p", 0.9)
    assert len(set(first)) == 4
    assert first == sampled("--top-p", 0.9, "--batch-size", 1) != sampled("--top-p", 0.9, "--seed", 1)
    assert sampled("--top-k", 1) == answer_rows(lively(), rows=ROWS[:2] * 2)


def test_a_video_file_and_a_system_prompt(lively, command, tmp_path):
    frames, metadata = load_video(str(write_video(tmp_path / "a.mp4", FRAMES * 4, fps=4)), backend="pyav")
    messages = [message("system", "Watch."), message("user", "video", "Who?")]
    video = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": True, "fps": 2}
    text, length = generated(load(lively()), lively(), messages, TOKENS, **video)
    arguments = ("--video", "a.mp4", "--system", "Watch.", "--max-new-tokens", TOKENS, "--out", "one.jsonl")
    assert command("generate", lively(), "--prompt", "Who?", *arguments) == printable(text) + "\n"
    assert read_lines(tmp_path / "one.jsonl")[0]["prompt_tokens"] == length


def test_every_output_of_a_run_sees_images_as_its_training_did(lively, chat_shards, command, tmp_path):
    keys = "train.steps=2 train.global_batch_size=2 lora.rank=4 optimizer.lr=3e-2 data.max_pixels=4000"
    train(lively(), chat_shards, run := tmp_path / "run", f"{keys} model.new_tokens=[What]")
    model = peft.PeftModel.from_pretrained(load(lively()), run / "adapter")
    wanted = shown(model, run / "hf")
    assert wanted != shown(load(lively()), run / "hf")
    for path in (run, run / "hf", run / "adapter", *(run / "checkpoints").glob("step*")):
        assert command("generate", path, *ASK) == wanted, path
    edit_json(run / "adapter/adapter_config.json", base_model_name_or_path="moved")
    assert "--base" in command("generate", run / "adapter", *ASK)
    assert command("generate", run / "adapter", "--base", lively(), *ASK) == wanted
    larger = shown(model, run / "hf", size={"shortest_edge": 3136, "longest_edge": 20000})
    assert command("generate", run, "data.max_pixels=20000", *ASK) == larger != wanted

    command("generate", run, "--prompt", "x" * 300, "--max-new-tokens", 1, "--out", "long.jsonl")
    assert read_lines(tmp_path / "long.jsonl")[0]["prompt_tokens"] > 300  # beyond the run's data.seq_length
