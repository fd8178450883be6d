"""Runs inside ms-swift, in its environment. It gives that our tokens and labels, and records what it trained on."""

import dataclasses
import json
import time
from pathlib import Path

from swift.callbacks import TrainerCallback, callbacks_map
from swift.template import TEMPLATE_MAPPING, register_template


class Record(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_) -> None:
        self.trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self.counts, self.began = [], time.time()
        prepare = self.trainer._prepare_inputs

        def counting(inputs: dict) -> dict:
            """The sums stay on the device, so that nothing waits for them."""
            tokens = inputs["attention_mask"].sum() if "attention_mask" in inputs else inputs["input_ids"].numel()
            self.counts.append((tokens, (inputs["labels"] != -100).sum()))
            return prepare(inputs)

        self.trainer._prepare_inputs = counting

    def on_step_end(self, *_, **__) -> None:
        self.ended = time.time()

    def on_train_end(self, args, state, control, **_) -> None:
        tokens, labelled = (int(sum(column)) for column in zip(*self.counts, strict=True))
        losses = [line["loss"] for line in state.log_history if "loss" in line]
        record = {"tokens": tokens, "labelled": labelled, "trained": self.trained, "losses": losses}
        record |= {"steps": state.global_step, "began": self.began, "ended": self.ended}
        Path(args.output_dir, "record.json").write_text(json.dumps(record))


QWEN = TEMPLATE_MAPPING["qwen2_5_vl"]


class SameTokens(QWEN.template_cls):
    def _encode(self, inputs) -> dict:
        self.image_token_id = self.config.image_token_id  # it has the released tokenizer's in its code
        encoded = super()._encode(inputs)
        encoded["labels"][-1] = -100  # it would also train on the newline after the end token
        return encoded


callbacks_map["record"] = Record
register_template(dataclasses.replace(QWEN, template_cls=SameTokens), exist_ok=True)
