"""The `groupwise` command. Each command imports what it needs, so that help and mistakes come at once."""

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from groupwise.config.loading import load_config
from groupwise.config.schema import Config
from groupwise.errors import GroupwiseError, InputError
from groupwise.services.output import STANDARD_ERROR, chatter_to, own_output, printable

app = typer.Typer(
    help="Train language models with GRPO on Ray, vLLM and DeepSpeed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[a.b=value]...", help="Settings that replace the file's.")
]


def _settings(config: Path, overrides: list[str] | None) -> Config:
    settings = load_config(config, overrides or ())
    from groupwise.services.preflight import with_absolute_paths

    return with_absolute_paths(settings)


@contextlib.contextmanager
def _results() -> Iterator[Callable[[str], None]]:
    """A way to print, while everything that libraries and rewards print goes to standard error."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with own_output() as stream, chatter_to(STANDARD_ERROR):
        yield lambda text: print(text, file=stream)


def _warn(notices: list[str]) -> None:
    for notice in notices:
        typer.echo(f"warning: {printable(notice)}", err=True)


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Move the run in output_dir aside and start again.")] = False,
    from_step: Annotated[int | None, typer.Option(metavar="N", help="Go back to the checkpoint of this step.")] = None,
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Resume although the config changes what is learned.")
    ] = False,
) -> None:
    """Train, or resume the run that output_dir holds."""
    settings = load_config(config, overrides or ())
    from groupwise.services import launch

    launch.train(settings, fresh=fresh, from_step=from_step, allow_changes=allow_changes)


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    sample: Annotated[bool, typer.Option("--sample", help="Also draw a few groups from the model.")] = False,
    gpus: Annotated[str | None, typer.Option(metavar="NxGB", help="Plan for other GPUs, such as 8x80.")] = None,
) -> None:
    """Find mistakes before any GPU is taken."""
    settings = _settings(config, overrides)
    from groupwise.services.commands import check as command

    hardware = None if gpus is None else command.described_hardware(gpus)
    with _results() as say:
        asyncio.run(command.check(settings, lambda text: say(printable(text)), sample=sample, hardware=hardware))


@app.command("eval")
def evaluate(config: ConfigFile, overrides: Overrides = None) -> None:
    """Score model.name on data.eval, and print the metrics as JSON."""
    settings = _settings(config, overrides)
    from groupwise.services.commands.evaluate import evaluate_model

    with _results() as say:
        metrics, notices = asyncio.run(evaluate_model(settings))
        say(json.dumps(metrics, indent=1))
    _warn(notices)


@app.command()
def score(
    config: ConfigFile,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Rows with a `completion` column.")],
    overrides: Overrides = None,
) -> None:
    """Score each row's completion with the config's rewards, and print a line of JSON for it."""
    settings = _settings(config, overrides)
    from groupwise.services.commands.score import score_file

    with _results() as say:
        notices = asyncio.run(score_file(settings, file, lambda row: say(json.dumps(row))))
    _warn(notices)


@app.command()
def convert(
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE", help="A TRL or open-r1 YAML file.")],
    gpus: Annotated[int, typer.Option(min=1, metavar="N", help="How many GPUs the recipe trains on.")],
) -> None:
    """Print a config for a TRL or open-r1 recipe."""
    from groupwise.services.commands import convert as command

    typer.echo(command.convert(recipe, gpus), nl=False)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")],
    target: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    step: Annotated[int | None, typer.Option(metavar="N", help="The checkpoint's step; by default the latest.")] = None,
) -> None:
    """Write a checkpoint as a model folder."""
    from groupwise.services.commands.export import export_checkpoint

    typer.echo(f"Wrote step {export_checkpoint(run, target, step)} to {target}")


def main() -> None:
    try:
        app()
    except GroupwiseError as error:
        typer.echo(f"error: {printable(str(error))}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
