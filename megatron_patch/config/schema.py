"""Every key of a run, with its type and default. docs/configuration.md describes them for users."""

from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from megatron_patch.config.data import DataConfig
from megatron_patch.config.locator import LocatorConfig
from megatron_patch.config.regions import RegionsConfig
from megatron_patch.config.types import Amount, Count, Fraction, Positive, Whole
from megatron_patch.errors import UserError

Precision = Literal["bf16", "fp32"]
Recompute = Literal["none", "selective", "full"]
Part = str  #: such as tower, projector, decoder, embeddings or head, or a module's name in transformers
Steps = Whole | Fraction  #: a number of steps, or below 1 a share of the run
Interval = Whole | Literal["epoch"]  #: 0 is only at the end
ADAPTER_LR, PRETRAINED_LR = 1e-4, 1e-5
WARMUP_SHARE, DECAY_SHARE = 0.03, 0.1
TASK_SECTIONS = {"regions": "regions", "search": "locator"}  #: the keys that only one task reads


@dataclass
class ModelConfig:
    path: str | None = None
    init: Literal["pretrained", "random"] = "pretrained"
    freeze: list[Part] = field(default_factory=list)
    unfreeze: list[Part] = field(default_factory=list)  #: trained in full, whatever else is set
    unfreeze_tower_blocks: Whole = 0  #: of the tower, only this many last blocks train
    new_tokens: list[str] = field(default_factory=list)
    drop_path: Fraction | None = None
    # In place of `path`, the parts of a new model.
    vision: str | None = None
    language: str | None = None
    # For InternVL, whole or from parts.
    projector: str | None = None
    image_size: Count | None = None
    select_layer: int | None = None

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
class LoraConfig:
    """What is left unset comes from the stored adapter, if there is one."""

    rank: Annotated[int, Field(ge=0, le=16384)] | None = None  #: 0 merges any stored adapter, and adds none
    alpha: Positive | None = None  #: twice the rank by default
    dropout: Fraction | None = None
    targets: list[str] = field(default_factory=list)  #: by default every linear layer of the decoder
    path: str | None = None  #: a PEFT adapter to start from


@dataclass
class TrainConfig:
    steps: Count | None = None
    epochs: Annotated[float, Field(gt=0, le=10**6)] | None = None  #: one pass when neither is given
    fill_last_step: bool = False  #: of each epoch, from the next one
    global_batch_size: Count = 8
    micro_batch_size: Count | None = None  #: by default as many rows as fit `data.seq_length`
    precision: Precision | None = None  #: bf16 on a GPU, fp32 on a CPU
    recompute: Recompute = "none"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    task: Literal["chat", "regions", "search"] | None = None  #: by default the model's own

    @property
    def fills_steps(self) -> bool:
        """A run that is measured in steps has full ones throughout."""
        return self.fill_last_step or self.steps is not None

    def check_divides(self, replicas: int) -> None:
        rows = replicas * (self.micro_batch_size or 1)
        if self.global_batch_size % rows:
            each = f"train.micro_batch_size={self.micro_batch_size} x " if self.micro_batch_size else ""
            raise UserError(
                f"{each}{replicas} data-parallel ranks does not divide "
                f"train.global_batch_size={self.global_batch_size}. Make the global batch a multiple of {rows}."
            )

    def check_task(self, own: str) -> None:
        if self.task not in (None, own):
            raise UserError(f"train.task={self.task}, but this model is one for the {own} task. Remove the key.")


@dataclass
class OptimizerConfig:
    lr: Amount | None = None  #: see `peaks`
    pretrained_lr: Amount | None = None  #: for pretrained weights that train beside an adapter
    min_lr: Amount = 0.0
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    warmup_steps: Steps | None = None  #: WARMUP_SHARE by default
    decay_steps: Steps | None = None  #: the last part of `wsd`; DECAY_SHARE by default
    weight_decay: Amount = 0.01
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    eps: Positive = 1e-8
    clip_grad: Amount = 1.0  #: 0 turns clipping off
    max_bad_steps: Count = 5  #: non-finite steps in a row that end the run
    rates: dict[Part, Amount] = field(default_factory=dict)  #: in place of `lr`, for some parts
    tower_decay: Annotated[float, Field(gt=0, le=1)] = 1.0  #: each tower block's rate over that of the next

    def peaks(self, adapted: bool) -> tuple[float, float]:
        """`lr` and `pretrained_lr`. A given `lr` holds for all that trains."""
        if self.lr is None:
            lr, pretrained = ADAPTER_LR if adapted else PRETRAINED_LR, PRETRAINED_LR
        else:
            lr = pretrained = self.lr
        return lr, pretrained if self.pretrained_lr is None else self.pretrained_lr


@dataclass
class ParallelConfig:
    tensor: Count = 1
    sequence: bool = False
    pipeline: Count = 1
    virtual_pipeline: Count = 1
    context: Count = 1
    vision: Literal["tensor", "data"] | None = None
    stage_layers: list[Whole] | None = None  #: decoder layers per stage, virtual ones included, in model order
    overlap: bool | None = None  #: on a GPU by default

    @property
    def replica_size(self) -> int:
        """The ranks that hold one copy of the model between them."""
        return self.tensor * self.pipeline * self.context


@dataclass
class RuntimeConfig:
    device: Literal["auto", "cpu", "cuda"] = "auto"
    timeout_minutes: Annotated[int, Field(ge=1, le=10**5)] = 30
    transformer_engine: bool = True
    peak_tflops: Annotated[float, Field(ge=1e-6, le=1e9)] | None = None


@dataclass
class RunConfig:
    dir: str = "runs/default"
    from_: str | None = None  #: a checkpoint whose optimizer, step and data position a new run takes over
    save_every: Interval = "epoch"
    save_minutes: Positive | None = 30.0
    keep: Count | Literal["all"] = 3
    background_save: bool = True
    time_limit_minutes: Positive | None = None
    eval_every: Interval | None = None  #: by default whenever `save_every` or `save_minutes` saves
    eval_first: bool | None = None  #: by default, if there are validation rows
    tensorboard: bool = True
    wandb_project: str | None = None
    export: Literal["last", "best"] | None = None  #: the best where the task has its own measure of that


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
    regions: RegionsConfig = field(default_factory=RegionsConfig)
    locator: LocatorConfig = field(default_factory=LocatorConfig)

    def validate(self) -> None:
        """The checks between keys that need neither the model nor the data."""
        for section in (self.model, self.data, self.regions, self.locator):
            section.validate()
        if not self.run.dir.strip():
            raise UserError("run.dir is empty. Name a folder for the run.")
        if self.optimizer.decay_steps is not None and self.optimizer.schedule != "wsd":
            raise UserError("optimizer.decay_steps has no effect without optimizer.schedule=wsd. Set it, or remove it.")
        if self.lora.path and self.model.vision:
            raise UserError("lora.path needs the adapter's base as model.path, not a model from parts.")
        if self.train.steps is not None and self.train.epochs is not None:
            raise UserError("train.steps and train.epochs are both set. Keep one, and set the other to null.")
        if self.parallel.virtual_pipeline > 1 and self.parallel.pipeline == 1:
            raise UserError("parallel.virtual_pipeline needs parallel.pipeline of 2 or more.")

    def data_parallel_size(self, ranks: int) -> int:
        """The number of model copies. Refuses ranks and batch sizes that do not divide."""
        parallel = self.parallel
        if ranks % parallel.replica_size:
            raise UserError(
                f"parallel.tensor={parallel.tensor} x parallel.pipeline={parallel.pipeline} x "
                f"parallel.context={parallel.context} does not divide the number of ranks, {ranks}. "
                f"Start a multiple of {parallel.replica_size} (--nproc), or change the layout."
            )
        self.train.check_divides(replicas := ranks // parallel.replica_size)
        return replicas

    def flat(self) -> dict[str, Any]:
        """By dotted key, with each entry of a table as a key of its own."""
        keys: dict[str, Any] = {}
        for section, values in self.nested().items():
            for name, value in values.items():
                entries = {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
                keys |= {f"{section}.{key}": each for key, each in entries.items()}
        return keys

    def nested(self) -> dict[str, dict[str, Any]]:
        """As a recipe spells it. A field ends in an underscore where Python has taken its name."""
        return asdict(self, dict_factory=lambda fields: {name.rstrip("_"): value for name, value in fields})
