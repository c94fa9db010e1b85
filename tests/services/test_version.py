from importlib import metadata

from typer.testing import CliRunner

from groupwise.services.cli.app import app


def test_version_is_printed_last():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout.split()[-1]) == (0, metadata.version("groupwise"))
