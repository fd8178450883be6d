"""The keys that every run has, and a run's values of those and of the ones that families and tasks add."""

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import Field, StringConstraints

from megatron_patch.config.data import DataConfig
from megatron_patch.config.keys import (
    Amount,
    Count,
    Fraction,
    Key,
    Keys,
    Positive,
    Section,
    Trait,
    Whole,
    declared,
    key,
)
from megatron_patch.errors import UserError
from megatron_patch.registry import FAMILIES, TASKS

Precision = Literal["bf16", "fp32"]
Layers = Literal["auto", "none", "full"] | Whole
PartName = str  #: such as tower, projector, decoder, embeddings or head, or a module's name in transformers
Steps = Whole | Fraction  #: a number of steps, or below 1 a share of the run
Interval = Whole | Literal["epoch"]  #: 0 is only at the end
ADAPTER_LR, PRETRAINED_LR = 1e-4, 1e-5
WARMUP_SHARE, DECAY_SHARE = 0.03, 0.1


@dataclass
class ModelConfig(Section):
    section = "model"

    path: str | None = key(
        None,
        "A hub id[@revision], Hugging Face folder, PEFT adapter, Megatron checkpoint or run. A resume needs none.",
        affects="place",
        traits=("path",),
    )
    init: Literal["pretrained", "random"] = key(
        "pretrained",
        "`random` ignores stored weights: matrices are normal with deviation 0.02, norms 1 and biases 0.",
        affects="model",
    )
    freeze: list[PartName] = key(
        [],
        "Parts or modules that do not train, and have no gradient buffer or optimizer state.",
        affects="model",
        traits=("published",),
    )
    unfreeze: list[PartName] = key(
        [],
        "These train in full: beside an adapter, within a frozen part, or where a task would freeze them.",
        affects="model",
        traits=("published",),
    )
    unfreeze_tower_blocks: Whole = key(
        0,
        "Of the tower, only this many last blocks train, in full. An adapter then leaves the tower out.",
        affects="model",
    )
    new_tokens: list[str] = key(
        [], "Added to the tokenizer. Their rows train even if their tables are frozen.", affects="start"
    )
    chat_template: str | None = key(
        None,
        "Replaces the model's, also in the export: a .jinja or JSON file, or another model's folder or hub id.",
        affects="start",
        traits=("path",),
    )
    vision: str | None = key(
        None, "In place of model.path, the vision encoder of a new model.", affects="start", traits=("path",)
    )
    language: str | None = key(
        None, "The language model that goes with model.vision.", affects="start", traits=("path",)
    )

    def validate(self) -> None:
        if self.path and (self.vision or self.language):
            raise UserError(
                "model.path is a whole model, and model.vision and model.language are parts. Keep one kind."
            )
        if bool(self.vision) != bool(self.language):
            raise UserError("A model from parts needs both model.vision and model.language, and no model.path.")
        if self.vision and self.init == "random":
            raise UserError("model.init=random applies to model.path. Parts bring their weights.")
        if both := {part.lower() for part in self.freeze} & {part.lower() for part in self.unfreeze}:
            raise UserError(f"{both.pop()} is in both model.freeze and model.unfreeze. Keep one.")


@dataclass
class LoraConfig(Section):
    """What is left unset comes from the stored adapter, if there is one."""

    section = "lora"

    rank: Annotated[int, Field(ge=0, le=16384)] | None = key(
        None, "By default there is no new adapter. 0 also merges one that the model has."
    )
    alpha: Positive | None = key(None, "The update is scaled by alpha / rank. By default twice the rank.")
    dropout: Fraction | None = key(
        None, "On the adapter's input; 0 by default. Modules that Megatron fuses share one mask."
    )
    targets: list[str] = key(
        [], "Linear layers by the end of their names, whole parts, or `all-linear`. By default the decoder's."
    )
    path: str | None = key(
        None,
        "A PEFT adapter to start from. Its base is model.path, or else the one that it names.",
        affects="start",
        traits=("path",),
    )


@dataclass
class TrainConfig(Section):
    section = "train"

    steps: Count | None = key(
        None,
        "The run's length. As an argument, it replaces a recipe's train.epochs.",
        affects="length",
        traits=("published",),
    )
    epochs: Annotated[float, Field(gt=0, le=10**6)] | None = key(
        None,
        "The run's length in passes over the data. One, if train.steps is not set either.",
        affects="length",
        traits=("published",),
    )
    fill_last_step: bool = key(False, "Fills each epoch's last step from the next epoch, as train.steps always does.")
    global_batch_size: Count = key(
        8, "Rows per step: samples, or packs when packing.", affects="order", traits=("published",)
    )
    micro_batch_size: Count | None = key(
        None,
        "Rows per forward pass, joined without padding. By default as many as fit data.seq_length.",
        affects="machine",
    )
    precision: Precision | None = key(
        None,
        "By default bf16 on a GPU and fp32 on a CPU. Gradients are summed and weights updated in fp32.",
        traits=("published",),
    )
    recompute: Literal["auto", "none", "selective", "full"] | Whole = key(
        "auto",
        "The decoder layers of each stage that keep only their input and run again in the backward pass. `auto` takes "
        "as few as each micro-batch needs to fit; `selective` only the MLPs of all.",
    )
    recompute_tower: Layers | None = key(
        None, "The same for the tower. By default `none` or `full` if train.recompute is, and otherwise `auto`."
    )
    balance_loss: Amount = key(
        0.0,
        "For a mixture of experts: the factor of transformers' load-balancing loss, taken over the global batch, such "
        "as 0.001. It costs a further forward pass.",
    )
    seed: Annotated[int, Field(ge=0, lt=2**31)] = key(
        0, "For the order of the data, new weights and dropout.", affects="order", traits=("published",)
    )
    task: Annotated[str, StringConstraints(to_lower=True)] | None = key(
        None, "What is learnt. By default the task that the checkpoint was made for.", affects="rows"
    )
    skip_steps: list[Count] = key(
        [], "These steps use up their samples and change no weight. A resume may add steps that are still to come."
    )

    @property
    def fills_steps(self) -> bool:
        """A run that is measured in steps has full ones throughout."""
        return self.fill_last_step or self.steps is not None

    @property
    def tower_recomputation(self) -> str | int:
        if self.recompute_tower is not None:
            return self.recompute_tower
        return self.recompute if self.recompute in ("none", "full") else "auto"

    def check_divides(self, replicas: int) -> None:
        rows = replicas * (self.micro_batch_size or 1)
        if self.global_batch_size % rows:
            each = f"train.micro_batch_size={self.micro_batch_size} x " if self.micro_batch_size else ""
            raise UserError(
                f"{each}{replicas} data-parallel ranks does not divide "
                f"train.global_batch_size={self.global_batch_size}. Make the global batch a multiple of {rows}."
            )


@dataclass
class OptimizerConfig(Section):
    section = "optimizer"

    lr: Amount | None = key(
        None,
        "The peak rate. By default 1e-5, or with an adapter 1e-4; a tenth of that for pairs.",
        traits=("published",),
    )
    pretrained_lr: Amount | None = key(
        None, "For pretrained weights that train beside an adapter. By default optimizer.lr if set, or else 1e-5."
    )
    min_lr: Amount = key(0.0, "Where the decay ends, one step after the last.", traits=("published",))
    schedule: Literal["cosine", "linear", "constant", "wsd"] = key(
        "cosine", "After the warm-up. `wsd` stays at the peak and then falls linearly.", traits=("published",)
    )
    warmup_steps: Steps | None = key(
        None, "Steps, or below 1 a share of the run. By default 0.03.", traits=("published",)
    )
    decay_steps: Steps | None = key(None, "The fall of `wsd`, in steps or as a share of the run. By default 0.1.")
    weight_decay: Amount = key(0.01, "Norms and biases have none.", traits=("published",))
    beta1: Fraction = key(0.9, "Adam's decay of the gradient's mean.")
    beta2: Fraction = key(0.95, "Adam's decay of the squared gradient's mean.")
    eps: Positive = key(1e-8, "Adam's epsilon.")
    clip_grad: Amount = key(1.0, "The largest gradient norm; 0 turns clipping off.")
    max_bad_steps: Count = key(
        5, "A step with a non-finite loss or gradient changes nothing. This many in a row end the run."
    )
    rates: dict[PartName, Amount] = key(
        {}, "A peak rate for a part or module, such as optimizer.rates.tower=2e-6. The narrower name wins."
    )
    tower_decay: Annotated[float, Field(gt=0, le=1)] = key(
        1.0, "Each tower block's rate over that of the next. The last has this times the tower's rate."
    )

    def peaks(self, adapted: bool, task: str = "chat") -> tuple[float, float]:
        """`lr` and `pretrained_lr`. A given `lr` holds for all that trains."""
        if self.lr is None:
            of_adapter, pretrained = TASKS[task].rates or (ADAPTER_LR, PRETRAINED_LR)
            lr = of_adapter if adapted else pretrained
        else:
            lr = pretrained = self.lr
        return lr, pretrained if self.pretrained_lr is None else self.pretrained_lr


@dataclass
class ParallelConfig(Section):
    section = "parallel"

    tensor: Count = key(1, "Tensor-parallel ranks.", affects="machine")
    sequence: bool = key(
        False,
        "Also splits norms and residuals over the tensor-parallel ranks. A mixture of experts always does.",
        affects="machine",
    )
    pipeline: Count = key(1, "Pipeline-parallel ranks.", affects="machine")
    virtual_pipeline: Count = key(1, "Stages per pipeline rank.", affects="machine")
    context: Count = key(1, "Context-parallel ranks, which share each sample's tokens.", affects="machine")
    expert: Count = key(
        1,
        "Ranks that share out each layer's experts. They are a stage's tensor-, context- and data-parallel ranks.",
        affects="machine",
    )
    vision: Literal["tensor", "data"] | None = key(
        None,
        "`data` keeps the tower whole and shares the images out. By default `tensor` if the tower divides.",
        affects="machine",
    )
    stage_layers: list[Whole] | None = key(
        None,
        "Decoder layers per stage, virtual ones included, such as [4,8,8,8]. By default by estimated work.",
        affects="machine",
    )
    overlap: bool | None = key(
        None, "Overlaps gradient and parameter communication with compute. By default on a GPU.", affects="machine"
    )

    @property
    def replica_size(self) -> int:
        """The ranks that hold one copy of the model between them."""
        return self.tensor * self.pipeline * self.context

    @property
    def fewest_ranks(self) -> int:
        """A run's ranks are a multiple of this."""
        return math.lcm(self.replica_size, self.pipeline * self.expert)


@dataclass
class RuntimeConfig(Section):
    section = "runtime"

    device: Literal["auto", "cpu", "cuda"] = key("auto", "`auto` takes GPUs if there are any.", affects="machine")
    timeout_minutes: Annotated[int, Field(ge=1, le=10**5)] = key(
        30, "How long a rank waits for another within a step, or for a loader worker.", affects="machine"
    )
    transformer_engine: bool = key(
        True, "Uses Transformer Engine's linear layers when it is installed.", affects="machine"
    )
    memory_gib: Positive | None = key(
        None,
        "One rank's memory, for `auto` recomputation. By default what its GPU has free; a CPU has no limit.",
        affects="machine",
    )
    peak_tflops: Annotated[float, Field(ge=1e-6, le=1e9)] | None = key(
        None, "One rank's peak, for MFU. It is known for most data-centre GPUs from the A100 on.", affects="machine"
    )


@dataclass
class RunConfig(Section):
    section = "run"

    dir: str = key(
        "runs/default", "The folder for checkpoints, metrics and the export.", affects="place", traits=("path",)
    )
    from_: str | None = key(
        None,
        "A run or checkpoint to branch from, with its optimizer, step and place in the data.",
        affects="start",
        traits=("path",),
    )
    save_every: Interval = key(
        "epoch", "`epoch`, or the steps between checkpoints; 0 is never. The last step is always saved."
    )
    save_minutes: Positive | None = key(30.0, "Also saves when the last checkpoint is this old. `null` turns that off.")
    keep: Count | Literal["all"] = key(3, "How many of the newest checkpoints are kept, besides the best; or `all`.")
    background_save: bool = key(True, "Writes while training goes on, from a copy of each rank's share in host memory.")
    time_limit_minutes: Positive | None = key(
        None, "Saves and exits after this long. The next start does not inherit it.", affects="place"
    )
    eval_every: Interval | None = key(
        None, "`epoch`, or the steps between evaluations; 0 is only at the end. By default at each scheduled save."
    )
    eval_first: bool | None = key(None, "Evaluates before the first step. By default if there are validation rows.")
    patience: Count | None = key(
        None, "Ends the run after this many evaluations in a row without a new best.", affects="length"
    )
    profile: list[Count] | None = key(
        None, "[FIRST,LAST]: traces these steps, and prints where their time went.", affects="place"
    )
    tensorboard: bool = key(True, "Logs to TensorBoard, in the run's folder.")
    wandb_project: str | None = key(None, "Logs to this project of Weights & Biases. Needs `pip install '.[wandb]'`.")
    export: Literal["last", "best"] | None = key(
        None, "Which step is exported. By default `best` with run.patience or a task's own measure, or else `last`."
    )


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    run: RunConfig = field(default_factory=RunConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    #: By dotted name, the keys in sections of families and tasks, unless they have their defaults.
    added: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        each = all_keys()[name]
        if each.group in SECTIONS.values():
            return getattr(getattr(self, each.group.section), each.field)
        return self.added_to(each.group.section).get(name, each.new_default())

    def __setitem__(self, name: str, value: Any) -> None:
        each = all_keys()[name]
        if each.group in SECTIONS.values():
            setattr(getattr(self, each.group.section), each.field, value)
        elif value == each.default:
            self.added_to(each.group.section).pop(name, None)
        else:
            self.added_to(each.group.section)[name] = value

    def added_to(self, section: str) -> dict[str, Any]:
        return getattr(self, section).added if section in SECTIONS else self.added

    @property
    def all_added(self) -> dict[str, Any]:
        """The keys of families and tasks that are set, in whichever section."""
        added = dict(self.added)
        for section in SECTIONS:
            added |= self.added_to(section)
        return added

    def without(self, trait: Trait) -> "Config":
        """A copy in which the keys of families and tasks that have this trait are unset."""
        config = copy.deepcopy(self)
        for name in self.all_added:
            if trait in (each := all_keys()[name]).traits:
                config[name] = each.default
        return config

    def validate(self) -> None:
        """The checks between keys that need neither the model nor the data."""
        self.model.validate()
        for group in added_groups():
            group.of(self).validate()
        if self.train.task is not None:
            TASKS.require(self.train.task, "train.task is")
        if not self.run.dir.strip():
            raise UserError("run.dir is empty. Name a folder for the run.")
        if (steps := self.run.profile) and (len(steps) != 2 or steps[0] > steps[1]):
            raise UserError(f"run.profile={steps} must give the first step and then the last, such as [10,12].")
        if self.optimizer.decay_steps is not None and self.optimizer.schedule != "wsd":
            raise UserError("optimizer.decay_steps has no effect without optimizer.schedule=wsd. Set it, or remove it.")
        if self.lora.path and self.model.vision:
            raise UserError("lora.path needs the adapter's base as model.path, not a model from parts.")
        if self.train.steps is not None and self.train.epochs is not None:
            raise UserError("train.steps and train.epochs are both set. Keep one, and set the other to null.")

    def data_parallel_size(self, ranks: int) -> int:
        """The number of model copies. Refuses ranks and batch sizes that do not divide."""
        parallel = self.parallel
        if parallel.virtual_pipeline > 1 and parallel.pipeline == 1:
            raise UserError("parallel.virtual_pipeline needs parallel.pipeline of 2 or more.")
        if ranks % parallel.fewest_ranks:
            names = ("tensor", "pipeline", "context") if ranks % parallel.replica_size else ("expert", "pipeline")
            product = " x ".join(f"parallel.{name}={getattr(parallel, name)}" for name in names)
            raise UserError(
                f"{product} does not divide the number of ranks, {ranks}. "
                f"Start a multiple of {parallel.fewest_ranks} (--nproc), or change the layout."
            )
        self.train.check_divides(replicas := ranks // parallel.replica_size)
        return replicas

    def flat(self) -> dict[str, Any]:
        """By dotted key, with each entry of a table as a key of its own."""
        keys: dict[str, Any] = {}
        for section, values in self.nested().items():
            for name, value in values.items():
                entries = {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
                keys |= {f"{section}.{entry}": each for entry, each in entries.items()}
        return keys

    def nested(self) -> dict[str, dict[str, Any]]:
        """As a recipe spells it, with the keys of every family and task that is installed."""
        sections: dict[str, dict[str, Any]] = {}
        for dotted in all_keys():
            section, name = dotted.split(".")
            sections.setdefault(section, {})[name] = copy.copy(self[dotted])
        return sections


SECTIONS: dict[str, type[Section]] = {name: hint for name, hint in get_type_hints(Config).items() if name != "added"}


def added_groups() -> list[type[Keys]]:
    """Those of every family and task that is installed."""
    groups = [group for entry in FAMILIES.values() for group in entry.keys]
    groups += [group for entry in TASKS.values() for group in entry.keys]
    return list(dict.fromkeys(groups))


def all_keys() -> dict[str, Key]:
    """By dotted name."""
    keys: dict[str, Key] = {}
    for group in [*SECTIONS.values(), *added_groups()]:
        if twice := keys.keys() & declared(group).keys():
            raise UserError(f"The key {min(twice)} is registered twice. Rename it in {group.__name__}.")
        keys |= declared(group)
    return keys


def refuse_keys(added: Mapping[str, Any], groups: Collection[type[Keys]], user: str) -> None:
    """Stops at the first of the keys in `added` that belongs to one of these groups."""
    for group in groups:
        for name, each in declared(group).items():
            if name in added and (each.earlier_default is None or added[name] != each.earlier_default):
                raise UserError(group.refusal(name, user))
