import atexit
import fnmatch
import functools
import gc
import importlib
import multiprocessing
import os
import pkgutil
import re

# Ranks and loader workers are forked from this process, and a child hangs once its parent has used a thread pool.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

#: Imported once in this process, or every forked rank would import them again.
LAZY_IMPORTS = (
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",
    "megatron.core.fusions.fused_embedding_wgrad",
    "megatron.core.models.mimo.model.base",
    "megatron.core.extensions.transformer_engine_spec_provider",
    "megatron_patch.families.qwen2_vl.family",
    "megatron_patch.families.qwen2_vl.inputs",
    "megatron_patch.families.qwen2_vl.vision",
    "megatron_patch.families.smolvlm.inputs",
    "megatron_patch.verification.run",
    "transformers.models.auto.processing_auto",
    "transformers.models.qwen2.tokenization_qwen2",
    "transformers.models.qwen2_5_vl.processing_qwen2_5_vl",
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
    "transformers.models.qwen2_vl.modeling_qwen2_vl",
)
#: With all their modules, and only by the workers of a whole run.
LAZY_PACKAGES = (
    *(f"megatron_patch.{name}" for name in ("families", "models", "tasks", "training", "planning", "preference")),
    *(f"megatron_patch.{name}" for name in ("verification", "evaluation", "inference", "regions", "search")),
    *(f"transformers.models.{name}" for name in ("qwen2", "qwen3", "qwen2_vl", "qwen3_vl", "internvl", "got_ocr2")),
    *(f"transformers.models.{name}" for name in ("llama", "gpt2", "idefics3", "smolvlm", "sam", "owlvit")),
    *(f"transformers.models.{name}" for name in ("qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")),
)
#: These files start first, in this order, so that no worker is left alone with a long one at the end.
LONGEST = (
    "*/test_readme.py",
    "*/test_demo.py",
    "*/test_parity.py",
    "tests/te/*",
    "*/test_gradients.py",
    "*/test_model.py",
    "tests/training/*",
    "tests/runtime/*",
    "tests/models/*",
    "tests/verification/*",
    "tests/tasks/*",
)


@pytest.fixture(scope="session")
def fixtures():
    folder = os.environ.get("MEGATRON_PATCH_FIXTURES")
    if not folder:
        pytest.skip("set MEGATRON_PATCH_FIXTURES to the folder of real model and data files")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def noisy_models(tmp_path_factory):
    """A function from a family and config keys to a shared, read-only checkpoint."""
    for module in LAZY_IMPORTS:
        importlib.import_module(module)
    from tests.support import noisy_model

    return functools.cache(lambda *args, **keys: noisy_model(tmp_path_factory.mktemp("model"), *args, **keys))


@pytest.fixture(scope="session")
def chat_shards(tmp_path_factory):
    from tests.support import write_shards

    return write_shards(tmp_path_factory.mktemp("data"))


def pytest_configure(config):
    """The CPU tests fork this process, which is not safe once it has used CUDA. So the two kinds never run together."""
    gc.set_threshold(50_000, 20, 100)  # the imports leave 600,000 objects, which each full collection walks
    atexit.register(gc.freeze)
    os.fsync = os.fstat  # no test cuts the power, and each run would wait for the disk dozens of times
    from megatron_patch.runtime.process import select_device

    select_device("auto" if config.option.markexpr == "gpu" else "cpu")
    if config.option.markexpr != "gpu":
        from torch.distributed import distributed_c10d

        from tests.gloo import SharedDeviceGloo

        distributed_c10d.ProcessGroupGloo = SharedDeviceGloo


def pytest_collection_modifyitems(config, items):
    if not hasattr(config, "workerinput"):
        return

    def place(item):
        file = item.nodeid.partition("::")[0]
        return next((number for number, pattern in enumerate(LONGEST) if fnmatch.fnmatch(file, pattern)), len(LONGEST))

    items.sort(key=place)
    # Loading a config prints it for a log that is off, and builds several more to that end.
    importlib.import_module("transformers").PreTrainedConfig.__repr__ = object.__repr__
    for name in LAZY_IMPORTS:
        importlib.import_module(name)
    for name in LAZY_PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            if ".modular_" not in module.name:  # the sources that transformers generates its models from
                importlib.import_module(module.name)


def pytest_runtest_setup(item):
    from megatron_patch.runtime.process import gpu_count

    if (marker := item.get_closest_marker("gpu")) and gpu_count() < (needed := marker.kwargs.get("count", 1)):
        pytest.skip(f"needs {needed} GPU(s), and `make test-gpu`")


@pytest.fixture
def energon_workers():
    """Each begins by looking at every object that is not frozen, which takes seconds.

    Their loader is held by a cycle. Left to the collector, it would wait 5 seconds for each of them, in any test.
    """
    gc.freeze()
    yield
    for worker in multiprocessing.active_children():
        worker.terminate()
        worker.join()
    gc.unfreeze()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in `tmp_path`, and gives what was printed, or else the error."""
    from megatron_patch.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            main(list(map(str, arguments)))
        return caught.value.code or capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    from megatron_patch.cli.main import main
    from tests.data.samples import tiny_folder

    def run(data, arguments="", model=None):
        named = [] if "model.vision" in arguments else ["--model", str(model or tiny_folder())]
        with pytest.raises(SystemExit) as caught:
            main(["inspect", str(data), *named, "data.workers=0", *arguments.split()])
        return caught.value.code or re.sub(" +", " ", capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    return run
