"""The tasks, by the name that a model's files imply. Each is imported only when it is used."""

import importlib

from megatron_patch.config.schema import Config
from megatron_patch.models.source import ModelSource
from megatron_patch.tasks.base import Task

TASKS = {"chat": "ChatTask", "regions": "RegionTask", "search": "SearchTask"}


def make_task(source: ModelSource, config: Config) -> Task:
    name = source.location.task
    return getattr(importlib.import_module(f"megatron_patch.tasks.{name}.task"), TASKS[name])(source, config)
