"""AdamW on Megatron's distributed optimizers, clipped as one. Its state is saved as blocks of the model's tensors."""

import math
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from megatron.core.optimizer import OptimizerConfig as MegatronOptimizerConfig
from megatron.core.optimizer import get_megatron_optimizer, get_standard_config_overrides
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate

from megatron_patch.checkpoint.distributed import cut
from megatron_patch.config.schema import OptimizerConfig
from megatron_patch.models.common.stack import Backend
from megatron_patch.models.weights import Weights
from megatron_patch.training.engine import Engine
from megatron_patch.training.profiling import mark

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, engine: Engine, config: OptimizerConfig) -> None:
        self.engine, self.config = engine, config
        self.updates, self._has_moments = 0, False
        self.frozen: list[ShardedTensor] = []
        model_config = engine.stages[0].config
        settings = MegatronOptimizerConfig(
            lr=engine.tuning.lr,
            min_lr=config.min_lr,
            weight_decay=config.weight_decay,
            adam_beta1=config.beta1,
            adam_beta2=config.beta2,
            adam_eps=config.eps,
            bf16=model_config.bf16,
            params_dtype=model_config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=engine.groups.layout.overlap,
        )
        overrides = get_standard_config_overrides(settings) | self._rate_overrides()
        self._chain = get_megatron_optimizer(settings, engine.wrapped, overrides, use_gloo_process_groups=False)
        # Megatron gives experts an optimizer of their own, and leaves a stub where nothing trains.
        self._optimizers = [each for each in self._chain.chained_optimizers if not each.is_stub_optimizer]
        for adam, group in self._groups():
            # Megatron marks norms and biases, but leaves it to its scheduler to exempt them.
            group["weight_decay"] = config.weight_decay * group["wd_mult"]
            if isinstance(adam, torch.optim.AdamW):  # Apex's and Transformer Engine's are fused already
                group["fused"] = True

    @property
    def kernels(self) -> str:
        """What computes on this rank, for the console."""
        linears = "Transformer Engine's" if Backend(self.engine.groups.layout).uses_engine else "torch's"
        adams = {f"{type(each.optimizer).__module__.partition('.')[0]}'s" for each in self._optimizers}
        return f"Attention: {self.engine.attention}. Linear layers: {linears}. Adam: {', '.join(adams) or 'none'}"

    def _groups(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Every parameter group, after the Adam that has it."""
        for each in self._optimizers:
            for group in each.optimizer.param_groups:
                yield each.optimizer, group

    def _rate_overrides(self) -> dict[ParamKey, dict[str, float]]:
        """Megatron makes a group for each, which holds the rate as a multiple of `optimizer.lr`."""
        lr, rates, placements = self.engine.tuning.lr, self.engine.tuning.rates, self.engine.placements

        def having(rate: float) -> ParamKey:
            return ParamKey(predicate=ParamPredicate(str(rate), lambda each: rates[placements[each][0].key] == rate))

        return {having(rate): {"lr_mult": rate / lr} for rate in set(rates.values()) - {lr}}

    def gradient_norm(self) -> float:
        mark("optimizer")
        self._chain.prepare_grads()
        # Megatron says which gradients count. Its own sum, without Apex, waits for the GPU once per tensor.
        gradients = [gradient for each in self._optimizers for gradient in each.get_grads_for_grad_norm()]
        device = self.engine.groups.device
        if device.type == "cpu":  # torch's norm loses digits over a long tensor there
            gradients = [piece for gradient in gradients for piece in gradient.split(1 << 14)]
        norms = torch._foreach_norm([torch.zeros(1, device=device), *gradients])
        squares = torch.stack(norms).double().square().sum()
        dist.all_reduce(squares, group=self._chain.get_grad_stats_parallel_group())
        return math.sqrt(squares.item())

    def discard_gradient(self) -> float:
        """Returns its norm."""
        norm = self.gradient_norm()
        self._chain.zero_grad()
        return norm

    def step(self, lr: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        norm = self.gradient_norm()
        if math.isfinite(norm):
            self._divide_gradients((norm + 1e-6) / self.config.clip_grad if 0 < self.config.clip_grad < norm else None)
            self.allocate_moments()
            for _, group in self._groups():
                group["lr"] = lr * group["lr_mult"]
            self._chain.step_with_ready_grads()
            self.updates += 1
        self._chain.zero_grad()
        return norm

    def allocate_moments(self) -> None:
        if not self._has_moments:
            self._start_moments(0)

    def _divide_gradients(self, divisor: float | None) -> None:
        for each in self._optimizers:
            if isinstance(each.optimizer, torch.optim.AdamW):  # it does so as it steps, which saves a pass
                each.optimizer.grad_scale = divisor and torch.full((), divisor, device=self.engine.groups.device)  # type: ignore[attr-defined]
            elif divisor and (masters := each.get_parameters()):
                torch._foreach_div_([master.grad for master in masters], divisor)

    def load_weights(self, weights: Weights, beyond_bf16: Container[str] = ()) -> None:
        """In bf16 the fp32 masters are read too, rather than copied from the rounded weights.

        Frozen weights have no master. Those whose keys are `beyond_bf16` get fp32 copies in host memory, to be saved.
        """
        placements = self.engine.placements
        wanted = [block for blocks in placements.values() for block in blocks]
        frozen = (block for parameter, blocks in placements.items() if not parameter.requires_grad for block in blocks)
        self.frozen = [block for block in frozen if is_main_replica(block.replica_id)]
        if self.engine.stages[0].config.bf16:
            wide = [block for block in self.frozen if block.key in beyond_bf16]
            copies = [replace(block, data=torch.empty(block.data.shape), dtype=torch.float32) for block in wide]
            self.frozen = [block for block in self.frozen if block.key not in beyond_bf16] + copies
            wanted += [*self._master_blocks(), *copies]
        weights.fill(wanted)

    def load_moments(self, checkpoint: Weights, updates: int) -> None:
        self.updates = updates
        self._start_moments(updates)
        checkpoint.fill(self._moment_blocks())

    def blocks_to_save(self, with_frozen: bool = True) -> list[ShardedTensor]:
        """Each weight once, at its full precision, and the moments."""
        self.allocate_moments()
        return [*self._master_blocks(), *self._moment_blocks(), *(self.frozen if with_frozen else ())]

    def gradient_blocks(self) -> Iterator[ShardedTensor]:
        """The parts of the gradient that this rank would step with."""
        for parameter, start, master, _ in self.owned():
            owned = parameter.main_grad.view(-1)[start : start + len(master)]
            yield from cut(self.engine.placements[parameter], start, owned)

    def _master_blocks(self) -> Iterator[ShardedTensor]:
        for parameter, start, master, _ in self.owned():
            yield from cut(self.engine.placements[parameter], start, master.detach())

    def _moment_blocks(self) -> Iterator[ShardedTensor]:
        for parameter, start, master, adam in self.owned():
            for name in MOMENTS:
                moment = adam.state[master][name]
                yield from cut(self.engine.placements[parameter], start, moment, f"optimizer.state.{name}.")

    def owned(self) -> Iterator[tuple[Any, int, torch.Tensor, Any]]:
        """(model parameter, the first element of it that this rank updates, the fp32 master from there on, its Adam)"""
        for each in self._optimizers:
            for parameter, (group, index) in each.model_param_group_index_map.items():
                start = each._get_model_param_range_map(parameter)["param"].start
                yield parameter, start, each.optimizer.param_groups[group]["params"][index], each.optimizer

    def _start_moments(self, updates: int) -> None:
        self._has_moments = True
        for adam, group in self._groups():
            for master in group["params"]:
                adam.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
                if isinstance(adam, torch.optim.AdamW):
                    # A counter each: torch advances it once per parameter, so a shared one would race ahead.
                    adam.state[master]["step"] = torch.tensor(float(updates), device=master.device)
            group["step"] = updates  # where Apex and Transformer Engine count
