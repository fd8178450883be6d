"""The peak of live tensors on real CPU ranks, measured without any of the estimate's code."""

import contextlib
import json
import weakref
from dataclasses import replace

import torch
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch.utils._python_dispatch import TorchDispatchMode

from examples.plugins.tiny_llava import write_llava
from megatron_patch import registry
from megatron_patch.config.parse import parse_config
from megatron_patch.demo.tiny import write_tiny_model
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.planning.sizes import Sizes
from megatron_patch.runtime.groups import from_all_ranks, init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.base import make_task
from megatron_patch.training.engine import Engine
from megatron_patch.training.fitting import _routing_at_random
from megatron_patch.training.optimizer import Optimizer
from tests.support import ROOT, WRITERS


class LiveTensors(TorchDispatchMode):
    """Counts each storage from the operation that makes it until it is freed."""

    def __init__(self):
        super().__init__()
        self.now, self.peak, self._storages = 0, 0, {}

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        for tensor in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta and not tensor._is_zerotensor():
                self._note(tensor.untyped_storage())
        self.peak = max(self.peak, self.now)
        return result

    def _note(self, storage):
        if (key := id(storage)) not in self._storages:
            self._storages[key] = storage.nbytes(), weakref.ref(storage, lambda _: self._forget(key))
            self.now += storage.nbytes()

    def _forget(self, key):
        self.now -= self._storages.pop(key)[0]


def write_model(folder, family, text, vision):
    """A tiny checkpoint's files, with these keys changed in its config.json. Its weights no longer fit."""
    if family == "llava":
        write_llava(folder)
    else:
        WRITERS.get(family, write_tiny_model)(folder, family)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(text)
    config["vision_config"].update(vision)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def measure(model, settings, ranks, watch=LiveTensors):
    """For each place in the pipeline: the estimate, and the fullest rank's bytes at its peak and between steps.

    That is over building, loading and two steps. With `data.path`, the micro-batches are like the data's first.
    """
    settings = [f"model.path={model}", "model.init=random", "runtime.device=cpu", "data.workers=0", *settings.split()]

    def on_rank():
        registry.load_plugins([str(ROOT / "examples/plugins/llava.py")])
        config, everyone = parse_config(settings), long_timeout_group()
        source = open_start(config)
        task = make_task(source, config)
        groups = init_groups(plan_layout(config, source.architecture, "cpu", everyone.size()), everyone)
        layout, place = groups.layout, groups.megatron.pp.rank()
        model_parallel_cuda_manual_seed(0)
        batch = _first_of_data(task) if config.data.path else task.dearest_micro_batch()
        batch = batch if place == 0 else replace(batch, pixels={})
        count = 2 if layout.pipeline == 1 else layout.pipeline * layout.virtual_pipeline
        with watch() as live:
            engine = Engine(task, groups)
            optimizer = Optimizer(engine, config.optimizer)
            optimizer.load_weights(source.weights)
            if task.has_reference:
                engine.as_reference = contextlib.nullcontext  # its weights would wait in host memory
            steps = [[_with_own_pixels(batch) for _ in range(count)] for _ in range(2)]  # as the feeder holds them
            with _routing_at_random(engine) if layout.expert > 1 else contextlib.nullcontext():
                for step in steps:
                    engine.forward_backward(step)
                    optimizer.step(1e-3)
            del steps, step
        memory, sizes = engine.memory, Sizes.of(batch)
        estimate = memory.peak(sizes, memory.recomputed(sizes, count), count)
        found = from_all_ranks(everyone, (place, estimate, live.peak, live.now))
        at_places = ([each[1:] for each in found if each[0] == place] for place in range(layout.pipeline))
        return [max(sharers, key=lambda each: each[1]) for sharers in at_places]

    return run_ranks(Launch("cpu", ranks, False), on_rank)


def _first_of_data(task):
    with contextlib.closing(task.loader(task.config.data.path, 0, 1)) as loader:
        return max(map(task.micro_batch, loader.next_step().batches), key=lambda each: each.tokens)


def _with_own_pixels(batch):
    return replace(batch, pixels={name: torch.randint_like(each, 256) for name, each in batch.pixels.items()})
