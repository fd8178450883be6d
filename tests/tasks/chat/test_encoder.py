"""The task encoder's batches in transformers."""

import random

import torch
from transformers import AutoModelForImageTextToText

from megatron_patch.data.record import VideoEntry
from tests.data.samples import IMAGE, VIDEO, chat, encoded, picture, tiny_encoder, tiny_folder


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
