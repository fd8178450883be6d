"""AdamW on Megatron's distributed optimizer, and its state as blocks of the whole model's tensors."""

import math
from collections.abc import Iterator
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
from megatron_patch.models.weights import Weights
from megatron_patch.training.engine import Engine

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, engine: Engine, config: OptimizerConfig) -> None:
        self.engine, self.config = engine, config
        self.updates = 0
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
        (self._sharded,) = get_megatron_optimizer(settings, engine.wrapped, overrides).chained_optimizers
        self._adam = self._sharded.optimizer
        for group in self._adam.param_groups:
            # Megatron marks norms and biases, but leaves it to its scheduler to exempt them.
            group["weight_decay"] = config.weight_decay * group["wd_mult"]
            if isinstance(self._adam, torch.optim.AdamW):  # Apex's and Transformer Engine's are fused already
                group["fused"] = True

    def _rate_overrides(self) -> dict[ParamKey, dict[str, float]]:
        """Megatron makes a group for each, which holds the rate as a multiple of `optimizer.lr`."""
        lr, rates, placements = self.engine.tuning.lr, self.engine.tuning.rates, self.engine.placements

        def having(rate: float) -> ParamKey:
            return ParamKey(predicate=ParamPredicate(str(rate), lambda each: rates[placements[each][0].key] == rate))

        return {having(rate): {"lr_mult": rate / lr} for rate in set(rates.values()) - {lr}}

    def gradient_norm(self) -> float:
        self._sharded.prepare_grads()
        # Megatron says which gradients count. Its own sum, without Apex, waits for the GPU once per tensor.
        gradients, device = self._sharded.get_grads_for_grad_norm(), self.engine.groups.device
        if device.type == "cpu":  # torch's norm loses digits over a long tensor there
            gradients = [piece for gradient in gradients for piece in gradient.split(1 << 14)]
        norms = torch._foreach_norm([torch.zeros(1, device=device), *gradients])
        squares = torch.stack(norms).double().square().sum()
        dist.all_reduce(squares, group=self._sharded.get_grad_stats_parallel_group())
        return math.sqrt(squares.item())

    def discard_gradient(self) -> float:
        """Returns its norm."""
        norm = self.gradient_norm()
        self._sharded.zero_grad()
        return norm

    def step(self, lr: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        norm = self.gradient_norm()
        if math.isfinite(norm):
            if 0 < self.config.clip_grad < norm and (masters := self._sharded.get_parameters()):
                torch._foreach_mul_([master.grad for master in masters], self.config.clip_grad / (norm + 1e-6))
            if not self.updates:
                self._start_moments(0)
            for group in self._adam.param_groups:
                group["lr"] = lr * group["lr_mult"]
            self._sharded.step_with_ready_grads()
            self.updates += 1
        self._sharded.zero_grad()
        return norm

    def load_weights(self, weights: Weights, exact_in_bf16: bool = True) -> None:
        """In bf16 the fp32 masters are read too, rather than copied from the rounded weights.

        Frozen weights have no master. Where bf16 would round them, exact copies wait in host memory to be saved.
        """
        placements = self.engine.placements
        wanted = [block for blocks in placements.values() for block in blocks]
        frozen = (block for parameter, blocks in placements.items() if not parameter.requires_grad for block in blocks)
        self.frozen = [block for block in frozen if is_main_replica(block.replica_id)]
        if self.engine.stages[0].config.bf16:
            wanted += self._master_blocks()
            if not exact_in_bf16:
                self.frozen = [replace(b, data=torch.empty(b.data.shape), dtype=torch.float32) for b in self.frozen]
                wanted += self.frozen
        weights.fill(wanted)

    def load_moments(self, checkpoint: Weights, updates: int) -> None:
        self.updates = updates
        self._start_moments(updates)
        checkpoint.fill(self._moment_blocks())

    def blocks_to_save(self, with_frozen: bool = True) -> list[ShardedTensor]:
        """Each weight once, at its full precision, and the moments."""
        if not self.updates:
            self._start_moments(0)
        return [*self._master_blocks(), *self._moment_blocks(), *(self.frozen if with_frozen else ())]

    def gradient_blocks(self) -> Iterator[ShardedTensor]:
        """The parts of the gradient that this rank would step with."""
        for parameter, start, master in self._owned():
            owned = parameter.main_grad.view(-1)[start : start + len(master)]
            yield from cut(self.engine.placements[parameter], start, owned)

    def _master_blocks(self) -> Iterator[ShardedTensor]:
        for parameter, start, master in self._owned():
            yield from cut(self.engine.placements[parameter], start, master.detach())

    def _moment_blocks(self) -> Iterator[ShardedTensor]:
        for parameter, start, master in self._owned():
            for name in MOMENTS:
                moment = self._adam.state[master][name]
                yield from cut(self.engine.placements[parameter], start, moment, f"optimizer.state.{name}.")

    def _owned(self) -> Iterator[tuple[Any, int, torch.Tensor]]:
        """(model parameter, the first element of it that this rank updates, the fp32 master from there on)"""
        for parameter, (group, index) in self._sharded.model_param_group_index_map.items():
            start = self._sharded._get_model_param_range_map(parameter)["param"].start
            yield parameter, start, self._adam.param_groups[group]["params"][index]

    def _start_moments(self, updates: int) -> None:
        for group in self._adam.param_groups:
            for master in group["params"]:
                self._adam.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
                if isinstance(self._adam, torch.optim.AdamW):
                    # A counter each: torch advances it once per parameter, so a shared one would race ahead.
                    self._adam.state[master]["step"] = torch.tensor(float(updates), device=master.device)
            group["step"] = updates  # where Apex and Transformer Engine count
