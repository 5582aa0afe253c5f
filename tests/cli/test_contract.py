import inspect
import re
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app

COMMANDS = get_command(app).commands
FUNCTIONS = {"programs": "find_programs", "weights": "cell_weights"}


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "demo"])
def test_each_flag_has_the_name_and_default_of_its_keyword(name):
    keywords = inspect.signature(getattr(cc, FUNCTIONS.get(name, name.replace("-", "_")))).parameters
    flags = {"n_factors" if flag.name == "factors" else flag.name: flag for flag in COMMANDS[name].params}
    options = {key for key, flag in flags.items() if not flag.required} - {"seed", "quiet", "force"}
    assert options <= set(keywords)
    for keyword in keywords.values():
        if keyword.kind is keyword.KEYWORD_ONLY and keyword.default is not keyword.empty:
            assert flags[keyword.name].default == (None if keyword.default == () else keyword.default), keyword.name


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(name):
    assert f"Example: `cellchoir {name} " in COMMANDS[name].help


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_with_whole_flag_names(name):
    text = CliRunner().invoke(app, [name, "--help"], terminal_width=80).output
    assert max(map(len, text.splitlines())) <= 80
    assert not re.search(r"<[\w\[\]|]+>|…|[{}]|x[<>]=", text)
    example = text.partition("Example:\n")[2].partition("\n\n")[0].replace("\\\n", "")
    assert f"`{' '.join(example.split())}`" in COMMANDS[name].help
    flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts if flag.startswith("--")}
    assert flags <= set(text.split())


@pytest.mark.parametrize("module", [cc, cc.pl])
def test_every_public_name_has_a_docstring_and_a_signature_that_help_can_show(module):
    for name in module.__all__:
        value = getattr(module, name)
        assert value.__doc__, name
        if inspect.isfunction(value):
            inspect.signature(value)


def test_a_mistyped_flag_or_command_gets_a_suggestion():
    for arguments, suggestion in ((["programs", "--covariat", "x"], "covariate"), (["deconvolv"], "'deconvolve'")):
        result = CliRunner().invoke(app, arguments)
        assert result.exit_code == 2
        assert suggestion in result.output


def test_the_shell_completes_flags():
    environment = {"_CELLCHOIR_COMPLETE": "complete_bash", "COMP_WORDS": "cellchoir programs --cov", "COMP_CWORD": "2"}
    assert CliRunner().invoke(app, env=environment, prog_name="cellchoir").output.split() == ["--covariate"]


def test_the_import_and_the_help_load_no_numerical_library():
    code = "import sys, cellchoir.cli; print(*{'numpy', 'pandas', 'h5py'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
