"""The `groupwise` command. Each command imports what it needs, so that help and mistakes come at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from groupwise.config.loading import load_config
from groupwise.errors import GroupwiseError, InputError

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
        from groupwise.services.display import printable

        typer.echo(f"error: {printable(str(error))}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
