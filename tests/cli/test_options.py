import pytest
import typer

from colbert_pyserini.cli import make_app
from colbert_pyserini.cli.options import Flag, add_flags, create_flags
from colbert_pyserini.config import BM25Settings, DenseSettings, EncoderSettings

COMMANDS = typer.main.get_command(make_app()).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_command_rejects_a_repeated_option(capsys, name):
    command = COMMANDS[name]
    for option in command.params:
        if option.param_type_name == "option" and not option.is_flag and not option.multiple:
            with pytest.raises(SystemExit):
                command([option.opts[0], "1", f"{option.opts[-1]}=2"])
            assert "is given 2 times" in capsys.readouterr().err


def test_add_flags_passes_only_the_flags_that_are_set_and_parses_structs():
    @add_flags(names=Flag(str, "", str.split), **create_flags(BM25Settings, EncoderSettings))
    def run_command(dense: DenseSettings, **options):
        calls.append((dense, options))

    app, calls = typer.Typer(), []
    app.command()(run_command)
    arguments = ["--names", "a b", "--k1", "0", "--fields", "title=2", "--query-length", "8", "--recall", "0.5"]
    app(arguments, standalone_mode=False)
    options = {"names": ["a", "b"], "k1": 0, "fields": {"title": 2}, "query_length": 8}
    assert calls == [(DenseSettings(recall=0.5), options)]
