"""Fits the `parallel.*` keys to a model, or says why they do not fit."""

from megatron_patch.config.schema import Config, ParallelConfig
from megatron_patch.errors import UserError
from megatron_patch.models.common.architecture import Architecture, DecoderShape
from megatron_patch.models.common.hybrid import delta_nets
from megatron_patch.runtime.layout import Layout, stage_ranges


def plan_layout(config: Config, architecture: Architecture, device: str, ranks: int) -> Layout:
    parallel, decoder, tower = config.parallel, architecture.decoder, architecture.tower
    _check_linear_attention(parallel, decoder)
    if not decoder.can_shard(parallel.tensor):
        choices = [str(size) for size in range(1, decoder.heads + 1) if decoder.can_shard(size)]
        raise UserError(
            f"parallel.tensor={parallel.tensor} does not divide the decoder's {decoder.heads} attention heads, "
            f"{decoder.kv_heads} key-value heads and MLP width {decoder.ffn}. Use one of: {', '.join(choices)}."
        )
    if (window := decoder.sliding_window) and config.data.seq_length > window:
        raise UserError(
            f"config.json has sliding_window={window}, and megatron-patch only trains on samples that fit into it. "
            f"Set data.seq_length to at most {window}."
        )
    tower_divides = tower.shardable and tower.heads % parallel.tensor == 0
    if parallel.vision == "tensor" and parallel.tensor > 1 and not tower.shardable:
        raise UserError("This model's vision tower cannot be sharded over ranks. Set parallel.vision=data.")
    if parallel.vision == "tensor" and parallel.tensor > 1 and not tower_divides:
        raise UserError(
            f"parallel.tensor={parallel.tensor} does not divide the vision tower's {tower.heads} heads. "
            "Set parallel.vision=data."
        )
    precision = config.train.precision or ("bf16" if device == "cuda" else "fp32")
    _check_experts(config, decoder, precision)
    return Layout(
        device=device,
        precision=precision,
        recompute=config.train.recompute,
        recompute_tower=config.train.tower_recomputation,
        tensor=parallel.tensor,
        # Experts are whole on each tensor-parallel rank, so those ranks must bring them different tokens.
        sequence=(parallel.sequence or decoder.experts is not None) and parallel.tensor > 1,
        pipeline=parallel.pipeline,
        virtual_pipeline=parallel.virtual_pipeline,
        context=parallel.context,
        stage_layers=_stage_layers(parallel, architecture, config.data.seq_length),
        data=config.data_parallel_size(ranks),
        replicated_tower=parallel.tensor > 1 and (parallel.vision == "data" or not tower_divides),
        overlap=device == "cuda" if parallel.overlap is None else parallel.overlap,
        transformer_engine=config.runtime.transformer_engine and device == "cuda",
        expert=parallel.expert,
    )


def _check_linear_attention(parallel: ParallelConfig, decoder: DecoderShape) -> None:
    for heads in (layer.key_heads for layer in delta_nets(decoder)):
        if heads % (parallel.tensor * parallel.context):
            choices = [str(size) for size in range(1, heads + 1) if heads % size == 0]
            raise UserError(
                f"parallel.tensor={parallel.tensor} times parallel.context={parallel.context} does not divide the "
                f"{heads} key heads of the decoder's DeltaNet layers. Make their product one of: {', '.join(choices)}."
            )


def _check_experts(config: Config, decoder: DecoderShape, precision: str) -> None:
    ranks, coefficient = config.parallel.expert, config.train.balance_loss
    if not (experts := decoder.experts):
        if ranks > 1 or coefficient:
            setting = f"parallel.expert={ranks}" if ranks > 1 else f"train.balance_loss={coefficient}"
            raise UserError(f"{setting} is for a mixture of experts, and this model has none. Remove the key.")
        return
    if experts.count % ranks:
        choices = [str(size) for size in range(1, experts.count + 1) if experts.count % size == 0]
        raise UserError(
            f"parallel.expert={ranks} does not divide the model's {experts.count} experts. "
            f"Use one of: {', '.join(choices)}."
        )
    multiple = 8 if precision == "bf16" else 4  # a grouped multiply takes rows of whole 16 bytes
    if decoder.hidden % multiple or experts.ffn % multiple:
        raise UserError(
            f"In {precision}, experts need widths that are multiples of {multiple}, but config.json has "
            f"hidden_size={decoder.hidden} and moe_intermediate_size={experts.ffn}."
        )
    if experts.per_token == 1 and experts.normalised:
        raise UserError(
            "config.json has num_experts_per_tok=1 with normalised probabilities, which leaves the router nothing to "
            "learn from. Megatron does not train such a model."
        )
    if decoder.activation != "silu":
        raise UserError(f"config.json has hidden_act={decoder.activation}, and experts only train with silu.")


def _stage_layers(parallel: ParallelConfig, architecture: Architecture, seq_length: int) -> tuple[int, ...]:
    decoder, tower = architecture.decoder, architecture.tower
    stages = parallel.pipeline * parallel.virtual_pipeline
    if given := parallel.stage_layers:
        if len(given) != stages or sum(given) != decoder.layers:
            raise UserError(
                f"parallel.stage_layers={given} must list {stages} stages whose layers add up to {decoder.layers}."
            )
        return tuple(given)
    if stages > decoder.layers:
        raise UserError(
            f"The decoder's {decoder.layers} layers do not divide over {stages} pipeline stages. "
            "Lower parallel.pipeline or parallel.virtual_pipeline."
        )
    # The first stage also runs the tower, and the last the head. The estimate takes half of the tokens to be visual
    # and a quarter to be labelled.
    other_work = [0.0] * stages
    other_work[0] += sum(tower.layer_weights) * tower.merge**2 / 2
    other_work[-1] += decoder.vocab * decoder.hidden / 4
    return _balanced_counts(_layer_costs(decoder, seq_length), other_work)


def _layer_costs(decoder: DecoderShape, seq_length: int) -> list[int]:
    """The decoder's weights, shared out by each layer's work, with attention over samples of half the longest length.

    Their sum is left as it is, since the tower is also weighed without its attention.
    """
    attended = seq_length // 4
    layers = zip(decoder.layer_weights, decoder.layer_pair_flops, strict=True)
    flops = [2 * weights + attended * pair_flops for weights, pair_flops in layers]
    all_weights, all_flops = sum(decoder.layer_weights), sum(flops)
    return [all_weights * own // all_flops for own in flops]


def _balanced_counts(costs: list[int], other_work: list[float]) -> tuple[int, ...]:
    """How many consecutive layers each stage gets, which is at least one."""
    counts, mean = [1] * len(other_work), sum(costs) / len(costs)
    for _ in range(len(costs) - len(counts)):  # each further layer goes to the stage with the least work
        work = [count * mean + other for count, other in zip(counts, other_work, strict=True)]
        counts[work.index(min(work))] += 1
    while move := _evening_move(counts, costs, other_work):  # where the layers differ
        counts[move[0]] -= 1
        counts[move[1]] += 1
    return tuple(counts)


def _evening_move(counts: list[int], costs: list[int], other_work: list[float]) -> tuple[int, int] | None:
    """A stage and its neighbour whose work is more even if the first hands over a layer."""
    held = [costs[layers.start : layers.stop] for layers in stage_ranges(counts)]
    work = [sum(own) + other for own, other in zip(held, other_work, strict=True)]
    for giver, own in enumerate(held):
        for taker, cost in ((giver - 1, own[0]), (giver + 1, own[-1])):
            if len(own) > 1 and 0 <= taker < len(held) and work[taker] + cost < work[giver]:
                return giver, taker
    return None
