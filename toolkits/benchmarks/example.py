"""`make example`'s training against transformers + PEFT: the time of a step and, with --train, the held-out score.

Both sides get the same rows in the same order, and start from the same factors. Each has a process of its own.
"""

import argparse
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers

from examples.smolvlm import fashion
from megatron_patch.config.parse import parse_config
from megatron_patch.config.schema import Config
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.errors import UserError
from megatron_patch.models.common.labels import IGNORED
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.runtime.process import select_device, silence_expected_warnings
from toolkits.benchmarks.measure import Timing, describe_machine, print_comparison
from toolkits.benchmarks.step import FLOOR, OURS, floor_seconds, time_steps

PEER = "transformers + PEFT"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="timed steps in each round, after one that is compared")
    parser.add_argument("--rounds", type=int, default=2, help="times that the two sides take turns")
    parser.add_argument("--profile", action="store_true", help="print the dearest operations of both sides")
    parser.add_argument("--train", action="store_true", help="also train with PEFT to the end, and score its model")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    options = parser.parse_args(argv)
    silence_expected_warnings()
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = parse_config([str(fashion.RECIPE), f"data.path={folder / 'shards'}", *options.settings])
        device = select_device(config.runtime.device)
        config.train.precision = config.train.precision or ("bf16" if device == "cuda" else "fp32")
        print(describe_machine(), f"{config.model.path}, {config.train.precision} on {device}", sep="\n", flush=True)
        in_process = functools.partial(run_ranks, Launch(device, 1, False))
        in_process(functools.partial(_write_data, folder))

        seconds: dict[str, tuple[float, ...]] = {OURS: (), PEER: ()}
        for turn in range(options.rounds):
            first_steps, last = {}, turn + 1 == options.rounds
            for name in (OURS, PEER):
                job = functools.partial(_measure, name, config, folder, device, options.runs, last, options.profile)
                first_steps[name], timed, floor = in_process(job)
                seconds[name] += timed
                seconds |= {FLOOR: (floor,)} if floor and name == OURS else {}
            tolerance = 0.05 if config.train.precision == "bf16" else 1e-3
            if not all(math.isclose(*pair, rel_tol=tolerance) for pair in zip(*first_steps.values(), strict=True)):
                raise UserError(f"The first step's loss and gradient norm differ: {first_steps}.")
        if options.rounds:
            timings = {name: Timing(values) for name, values in seconds.items()}
            rows = config.train.global_batch_size
            title = f"A step of {rows} rows. Both agree on loss and gradient norm."
            print_comparison(title, timings, peer=PEER, floor=FLOOR, work=60 * rows, unit="rows/minute")
        if options.train:
            in_process(functools.partial(_train_with_peft, config, folder, device))


def _write_data(folder: Path) -> None:
    fashion.write_rows(folder, False, fashion.HELD_OUT_ROWS)
    write_dataset(
        [fashion.write_rows(folder, True, fashion.TRAINING_ROWS)], folder / "shards", workers=0, progress=False
    )


def _measure(
    name: str, config: Config, folder: Path, device: str, runs: int, with_floor: bool, profile: bool
) -> tuple[tuple[float, float], tuple[float, ...], float]:
    """The first step's loss and gradient norm, each later step's time, and the floor. Loading data is not timed."""
    from megatron_patch.models.start import open_start
    from megatron_patch.tasks.chat.task import ChatTask
    from toolkits.benchmarks.step_contenders import our_step

    if name == OURS:
        config.data.workers = 0
        task = ChatTask(open_start(config), config)
        step, engine = our_step(task, task.loader(str(config.data.path), 0, 1).next_step().batches, device)
    else:
        peer = PeftTrainer(config, folder, device)
        step = functools.partial(peer.step, next(peer.batches()), config.optimizer.lr)
    first, seconds = step(), time_steps(step, runs, device)
    return first, seconds, floor_seconds(step, device, engine.stages, profile) if with_floor and name == OURS else 0.0


class PeftTrainer:
    """As fast as its users can make it: no cache, logits only for the answers, and fused AdamW."""

    def __init__(self, config: Config, folder: Path, device: str) -> None:
        from megatron_patch.models.common.stack import DTYPES
        from megatron_patch.models.start import open_start
        from megatron_patch.models.tuning.lora import read_factors
        from toolkits.benchmarks.step_contenders import peer_attention

        self._config, self._folder, self._device = config, folder, device
        source, settings = open_start(config), config.optimizer
        adapter, files = source.adapter, source.location.folder
        self.processor = transformers.AutoProcessor.from_pretrained(files, do_image_splitting=False)
        base = transformers.AutoModelForImageTextToText.from_pretrained(
            files, dtype=DTYPES[str(config.train.precision)], attn_implementation=peer_attention(device)
        )
        lora = peft.LoraConfig(r=adapter.rank, lora_alpha=adapter.alpha, target_modules=list(adapter.modules))
        self.model = peft.get_peft_model(base, lora).to(device).train()
        for name in adapter.modules:
            module = base.get_submodule(name)
            module.lora_A["default"].weight.data.copy_(read_factors(source, name, module.weight.shape)[0])
        self._trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        betas = (settings.beta1, settings.beta2)
        self._adamw = torch.optim.AdamW(
            self._trained, settings.lr, betas, settings.eps, settings.weight_decay, fused=True
        )

    def batches(self) -> Iterator[dict[str, Any]]:
        """One pass, through transformers' processor. Only the rows' order is ours."""
        rows, dataset = (
            fashion.read_rows(self._folder / "train.jsonl"),
            require_dataset(self._folder / "shards", "train"),
        )
        order = [dataset.record(dataset.index_at(n, self._config.train.seed))[1].row - 1 for n in range(len(rows))]
        question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": fashion.QUESTION}]}
        prompt = self.processor.apply_chat_template([question], add_generation_prompt=True)
        prompt_length = len(self.processor(text=prompt, images=[rows[0][0]])["input_ids"][0])
        for chosen in itertools.batched((rows[number] for number in order), self._config.train.global_batch_size):
            texts = [f"{prompt} {answer}<end_of_utterance>" for _, answer in chosen]
            images = [[image] for image, _ in chosen]
            inputs = self.processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt")
            answers = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, IGNORED)[:, prompt_length:]
            yield {"inputs": inputs.to(self._device), "answers": answers.to(self._device)}

    def step(self, batch: dict[str, Any], lr: float) -> tuple[float, float]:
        answers = batch["answers"]
        logits = self.model(**batch["inputs"], use_cache=False, logits_to_keep=answers.shape[1] + 1).logits[:, :-1]
        loss = F.cross_entropy(logits.flatten(0, 1).float(), answers.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self._trained, self._config.optimizer.clip_grad, foreach=True)
        self._adamw.param_groups[0]["lr"] = lr
        self._adamw.step()
        self._adamw.zero_grad()
        return loss.item(), norm.item()


def _train_with_peft(config: Config, folder: Path, device: str) -> None:
    from megatron_patch.training.state import learning_rate

    peer, steps = PeftTrainer(config, folder, device), fashion.TRAINING_ROWS // config.train.global_batch_size
    for step, batch in enumerate(peer.batches(), 1):
        loss, _ = peer.step(batch, learning_rate(config.optimizer, step, steps))
        print(f"PEFT step {step}/{steps}  loss {loss:.4f}", flush=True)
    peer.model.merge_and_unload().save_pretrained(folder / "merged")
    peer.processor.save_pretrained(folder / "merged")
    fashion.score([folder / "merged"], folder / "held_out.jsonl", folder / "report.json")
