import re

import pytest

from megatron_patch.cli.main import main
from tests.data.samples import tiny_folder


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    def run(data, arguments="", model=None):
        named = [] if "model.vision" in arguments else ["--model", str(model or tiny_folder())]
        with pytest.raises(SystemExit) as caught:
            main(["inspect", str(data), *named, "data.workers=0", *arguments.split()])
        return caught.value.code or re.sub(" +", " ", capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    return run
