"""Every key of a run, with its type and default. docs/configuration.md describes them for users."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from megatron_patch.config.data import DataConfig
from megatron_patch.config.locator import LocatorConfig
from megatron_patch.config.regions import RegionsConfig
from megatron_patch.config.types import Amount, Count, Fraction, Positive, Whole
from megatron_patch.errors import UserError

Precision = Literal["bf16", "fp32"]
Recompute = Literal["none", "selective", "full"]
Part = str  #: such as tower, projector, decoder, embeddings or head, or a module's name in transformers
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

    rank: Whole | None = None  #: 0 trains without an adapter, after merging any stored one
    alpha: Positive | None = None  #: twice the rank by default
    dropout: Fraction | None = None
    targets: list[str] = field(default_factory=list)  #: by default every linear layer of the decoder
    path: str | None = None  #: a PEFT adapter to start from


@dataclass
class TrainConfig:
    steps: Count | None = None
    epochs: Positive | None = None  #: one pass when neither is given
    global_batch_size: Count = 8
    micro_batch_size: Count = 1
    precision: Precision | None = None  #: bf16 on a GPU, fp32 on a CPU
    recompute: Recompute = "none"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    task: Literal["chat", "regions", "search"] | None = None  #: by default the model's own

    def check_task(self, own: str) -> None:
        if self.task not in (None, own):
            raise UserError(f"train.task={self.task}, but this model is one for the {own} task. Remove the key.")


@dataclass
class OptimizerConfig:
    lr: Amount = 1e-5
    min_lr: Amount = 0.0
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: Whole | None = None  #: 3% of the run by default
    weight_decay: Amount = 0.01
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    eps: Positive = 1e-8
    clip_grad: Amount = 1.0  #: 0 turns clipping off
    max_bad_steps: Count = 5  #: non-finite steps in a row that end the run
    rates: dict[Part, Amount] = field(default_factory=dict)  #: in place of `lr`, for some parts
    tower_decay: Annotated[float, Field(gt=0, le=1)] = 1.0  #: each tower block's rate over that of the next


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
    timeout_minutes: Count = 30
    transformer_engine: bool = True
    peak_tflops: Positive | None = None


@dataclass
class RunConfig:
    dir: str = "runs/default"
    save_every: Whole = 500  #: 0 saves only at the end
    save_minutes: Positive | None = None
    keep: Count = 3
    background_save: bool = True
    time_limit_minutes: Positive | None = None
    eval_every: Whole | None = None  #: `save_every` by default; 0 evaluates only at the end
    eval_first: bool = False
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
        if self.optimizer.rates and not self.optimizer.lr:
            raise UserError(
                "optimizer.rates follow the schedule of optimizer.lr, which is 0. Raise it, or freeze parts."
            )
        if self.lora.path and self.model.vision:
            raise UserError("lora.path needs the adapter's base as model.path, not a model from parts.")
        if self.train.steps is not None and self.train.epochs is not None:
            raise UserError("train.steps and train.epochs are both set. Keep one, and set the other to null.")
        if self.optimizer.min_lr > self.optimizer.lr:
            raise UserError(f"optimizer.min_lr={self.optimizer.min_lr} is above optimizer.lr={self.optimizer.lr}.")
        if self.parallel.virtual_pipeline > 1 and self.parallel.pipeline == 1:
            raise UserError("parallel.virtual_pipeline needs parallel.pipeline of 2 or more.")

    def data_parallel_size(self, ranks: int) -> int:
        """The number of model copies. Refuses ranks and batch sizes that do not divide."""
        parallel, train = self.parallel, self.train
        if ranks % parallel.replica_size:
            raise UserError(
                f"parallel.tensor={parallel.tensor} x parallel.pipeline={parallel.pipeline} x "
                f"parallel.context={parallel.context} does not divide the number of ranks, {ranks}. "
                f"Start a multiple of {parallel.replica_size} (--nproc), or change the layout."
            )
        replicas = ranks // parallel.replica_size
        rows = replicas * train.micro_batch_size
        if train.global_batch_size % rows:
            raise UserError(
                f"train.micro_batch_size={train.micro_batch_size} x {replicas} data-parallel ranks does not divide "
                f"train.global_batch_size={train.global_batch_size}. Make the global batch a multiple of {rows}."
            )
        return replicas
