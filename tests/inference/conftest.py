import pytest

from megatron_patch.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in `tmp_path`, and gives what was printed, or else the error."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            main(list(map(str, arguments)))
        return caught.value.code or capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run
