"""A LoRA step of DPO on the example's pairs, with one image and short answers: ours against TRL's DPOTrainer.

Both sides get the same pairs, precision and adapter, and neither recomputes. Each has a process of its own, and
preparing a batch is not timed. TRL cannot score its reference ahead of time when there are images.
"""

import argparse
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from PIL import Image

from examples.smolvlm import fashion, fashion_pairs
from megatron_patch.config.parse import parse_config
from megatron_patch.config.schema import Config
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.errors import UserError
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.runtime.process import select_device, silence_expected_warnings
from toolkits.benchmarks.measure import Timing, describe_machine, print_comparison
from toolkits.benchmarks.step import OURS, time_steps

PEER = "TRL's DPOTrainer"
TrainingStep = Callable[[], tuple[float, float]]  #: returns the loss and the gradient's norm


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=2, help="in a step")
    parser.add_argument("--runs", type=int, default=3, help="timed steps, after one that is compared")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    options = parser.parse_args(argv)
    silence_expected_warnings()
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        own = f"train.global_batch_size={options.pairs} train.micro_batch_size={options.pairs} train.recompute=none"
        own += f" train.task=preference data.path={folder / 'shards'} data.workers=0 data.shuffle=false"
        config = parse_config([str(fashion.RECIPE), *own.split(), *options.settings])
        device = select_device(config.runtime.device)
        config.train.precision = config.train.precision or ("bf16" if device == "cuda" else "fp32")
        print(describe_machine(), f"{config.model.path}, {config.train.precision} on {device}", sep="\n", flush=True)
        in_process = functools.partial(run_ranks, Launch(device, 1, False))
        in_process(functools.partial(_write_data, folder, options.pairs))

        first_steps, timings = {}, {}
        for name, prepare in ((OURS, _our_step), (PEER, _peer_step)):
            job = functools.partial(_measure, prepare, config, folder, device, options.runs)
            first_steps[name], timings[name] = in_process(job)
    tolerance = 0.05 if config.train.precision == "bf16" else 1e-3
    if not all(math.isclose(*pair, rel_tol=tolerance) for pair in zip(*first_steps.values(), strict=True)):
        raise UserError(f"The first step's loss and gradient norm differ: {first_steps}.")
    title = f"A step of {options.pairs} pairs. Both agree on loss and gradient norm."
    print_comparison(title, timings, peer=PEER, work=60 * options.pairs, unit="pairs/minute")


def _write_data(folder: Path, count: int) -> None:
    pairs = fashion_pairs.write_pairs(fashion.write_rows(folder, True, count), folder / "pairs.jsonl")
    write_dataset([pairs], folder / "shards", workers=0, progress=False)


def _measure(
    prepare: Callable[[Config, Path, str], TrainingStep], config: Config, folder: Path, device: str, runs: int
) -> tuple[tuple[float, float], Timing]:
    step = prepare(config, folder, device)
    return step(), Timing(time_steps(step, runs, device))


def _our_step(config: Config, folder: Path, device: str) -> TrainingStep:
    from megatron_patch.models.start import open_start
    from megatron_patch.preference.task import PreferenceTask
    from toolkits.benchmarks.step_contenders import our_step

    task = PreferenceTask(open_start(config), config)
    return our_step(task, task.loader(str(config.data.path), 0, 1).next_step().batches, device)[0]


def _peer_step(config: Config, folder: Path, device: str) -> TrainingStep:
    """The trainer's own loss, with fused AdamW. Its reference is the model with the adapter switched off."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    from toolkits.benchmarks.example import PeftTrainer

    peft, rows = PeftTrainer(config, folder, device), []
    for row in map(json.loads, (folder / "pairs.jsonl").read_text().splitlines()):
        answers = {"chosen": row["messages"][-1]["content"], "rejected": row["rejected_response"]}
        rows.append(
            {name: [{"role": "assistant", "content": text}] for name, text in answers.items()}
            | {"prompt": [{"role": "user", "content": fashion.QUESTION}]}
            | {"images": [Image.open(image).convert("RGB") for image in row["images"]]}
        )
    plain = {"activation_checkpointing": False, "report_to": "none", "max_length": None}
    options = DPOConfig(str(folder / "trl"), use_cpu=device == "cpu", bf16=config.train.precision == "bf16", **plain)
    # Given as a PEFT model, it would be taken for a trained one, and its adapter would be copied as the reference.
    adapter = peft.model.peft_config["default"]
    factors = {name: value.clone() for name, value in peft.model.state_dict().items() if "lora_" in name}
    trainer = DPOTrainer(
        peft.model.unload(),
        args=options,
        train_dataset=Dataset.from_list(rows),
        processing_class=peft.processor,
        peft_config=adapter,
    )
    model, batch = trainer.model.train(), trainer.data_collator(rows).to(device)
    model.load_state_dict(factors, strict=False)
    # TRL also scores the newline after the end token, and we do not.
    batch["completion_mask"][range(2 * len(rows)), batch["attention_mask"].sum(dim=1) - 1] = 0
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    adamw = torch.optim.AdamW(trained, config.optimizer.lr, fused=True)

    def step() -> tuple[float, float]:
        with trainer.accelerator.autocast():  # as in its `train`, or PEFT's fp32 adapters would compute in fp32
            loss = trainer.compute_loss(model, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, config.optimizer.clip_grad, foreach=True)
        adamw.step()
        adamw.zero_grad()
        return loss.item(), norm.item()

    return step
