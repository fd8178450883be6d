import functools
import importlib
import os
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
    "megatron.core.models.mimo.model.base",
    "megatron.core.extensions.transformer_engine_spec_provider",
    "megatron_patch.families.qwen2_vl.family",
    "megatron_patch.families.qwen2_vl.inputs",
    "megatron_patch.families.qwen2_vl.vision",
    "megatron_patch.families.smolvlm.inputs",
    "megatron_patch.verification.run",
    "transformers.models.auto.processing_auto",
    "transformers.models.qwen2_5_vl.processing_qwen2_5_vl",
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
    "transformers.models.qwen2_vl.modeling_qwen2_vl",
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
    from megatron_patch.runtime.process import select_device

    select_device("auto" if config.option.markexpr == "gpu" else "cpu")


def pytest_runtest_setup(item):
    from megatron_patch.runtime.process import gpu_count

    if (marker := item.get_closest_marker("gpu")) and gpu_count() < (needed := marker.kwargs.get("count", 1)):
        pytest.skip(f"needs {needed} GPU(s), and `make test-gpu`")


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
