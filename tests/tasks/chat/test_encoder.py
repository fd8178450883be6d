"""The task encoder under Energon's own loaders, and its batches in transformers."""

import json
import random

import pytest
import torch
import webdataset
from megatron.energon import (
    BaseWebdatasetFactory,
    Cooker,
    WorkerConfig,
    basic_sample_keys,
    get_loader,
    get_savable_loader,
    get_train_dataset,
    get_val_dataset,
    reraise_exception,
    stateless,
)
from transformers import AutoModelForImageTextToText

from megatron_patch.data.record import Record, VideoEntry
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.sample import ChatMLSample
from tests.data.samples import (
    IMAGE,
    VIDEO,
    batch_of,
    chat,
    encoded,
    exchange,
    picture,
    shard,
    tiny_encoder,
    tiny_folder,
    tiny_inputs,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")
WORKER = WorkerConfig(rank=0, world_size=1, num_workers=0, global_error_handler=reraise_exception)
QUESTIONS = ["No tag?", "In <image> here?", "<image> or <image>?"]


@pytest.fixture(scope="module")
def vqa(tmp_path_factory):
    root = tmp_path_factory.mktemp("vqa")
    with (root / "0.tar").open("wb") as file, webdataset.TarWriter(file) as tar:
        for key, question in enumerate(QUESTIONS):
            answers = ["yes"] if key == 0 else list("abcdefgh")
            tar.write({"__key__": str(key), "png": encoded(picture(70, 50)), "txt": question, "json": answers})
    BaseWebdatasetFactory.prepare_dataset(root, ["0.tar"], split_parts_ratio=[("train", 1)], workers=1)
    (root / ".nv-meta/dataset.yaml").write_text(
        "sample_type: {__module__: megatron.energon, __class__: VQASample}\n"
        "field_map: {image: png, context: txt, answers: json}\n"
    )
    return root


def one_pass(root, encoder, **options):
    dataset = get_val_dataset(
        root, split_part="train", worker_config=WORKER, batch_size=1, task_encoder=encoder, **options
    )
    return list(get_loader(dataset))


def test_vqa_samples_equal_the_same_conversation(vqa):
    inputs = tiny_inputs()
    encoder = ChatTaskEncoder(inputs, 99)
    untagged, tagged = one_pass(vqa, encoder)
    expected = batch_of(encoder, chat(("user", IMAGE, "No tag?"), ("assistant", "yes"), sizes=[(70, 50)]))
    torch.testing.assert_close(untagged.to_transformers(), expected.to_transformers(), rtol=0, atol=0)
    assert "In <|vision_start|>" in inputs.tokenizer.decode(tagged.text[0])
    assert encoder.skipped == {"media_mismatch/image": 1}


def test_energon_packs_and_resumes_with_the_hooks(vqa):
    def loader():
        sizes = {
            "batch_size": 1,
            "packing_buffer_size": 5,
            "shuffle_buffer_size": None,
            "max_samples_per_sequence": None,
        }
        return get_savable_loader(get_train_dataset(vqa, worker_config=WORKER, task_encoder=tiny_encoder(99), **sizes))

    first = loader()
    batches = iter(first)
    assert len(next(batches).sample_lengths[0]) > 1
    state = first.save_state_rank()
    expected = [next(batches).text.tolist() for _ in range(6)]
    second = loader()
    second.restore_state_rank(state)
    assert [batch.text.tolist() for _, batch in zip(range(6), second, strict=False)] == expected


def test_chatml_samples_from_a_cooker(tmp_path):
    @stateless
    def cook(files):
        record = Record.from_json(json.loads(files["json"]))
        return ChatMLSample(**basic_sample_keys(files), record=record, members=files)

    class Encoder(ChatTaskEncoder):
        decoder = None
        cookers = (Cooker(cook),)

    picture(70, 50).save(tmp_path / "a.png")
    root = shard(tmp_path, [exchange("<image>Is it?", "yes", images=["a.png"])])
    (tmp_path / "crude.yaml").write_text("{__module__: megatron.energon, __class__: CrudeWebdataset}")
    (batch,) = one_pass(root, Encoder(tiny_inputs(), 99), dataset_config=str(tmp_path / "crude.yaml"))
    expected = batch_of(tiny_encoder(), chat(("user", IMAGE, "Is it?"), ("assistant", "yes"), sizes=[(70, 50)]))
    torch.testing.assert_close(batch.to_transformers(), expected.to_transformers(), rtol=0, atol=0)


def test_packed_and_unpacked_rows_give_transformers_the_same_logits_and_loss():
    encoder = tiny_encoder()
    members = {"image0": encoded(picture(90, 60)), "frame": encoded(picture(56, 56))}
    video = VideoEntry(("frame",) * 6, False, 56, 56, 6, 0.8)
    records = [
        chat(("user", IMAGE, "What?"), ("assistant", "A cat."), sizes=[(90, 60)]),
        chat(("assistant", "A document."), kind="document"),
        chat(("user", VIDEO, IMAGE), ("assistant", "Both."), sizes=[(90, 60)], videos=(video,)),
        chat(("user", "Hi"), ("assistant", "Hello")),
    ]
    samples = [encoder.add_pixels(encoder.tokenize("key", record, random.Random())[0], members) for record in records]
    batches = (
        encoder.batch(samples),
        encoder.batch([encoder.pack_selected_samples(s) for s in (samples[:3], samples[3:])]),
    )
    model = AutoModelForImageTextToText.from_pretrained(tiny_folder())
    with torch.no_grad():
        unpacked, packed = (model(**batch.to_transformers()) for batch in batches)
    labelled = [batch.target != -100 for batch in batches]
    torch.testing.assert_close(packed.logits[labelled[1]], unpacked.logits[labelled[0]], atol=1e-4, rtol=0)
    own_loss = torch.nn.functional.cross_entropy(packed.logits.transpose(1, 2), batches[1].target)
    torch.testing.assert_close([packed.loss, unpacked.loss], [own_loss, own_loss])
