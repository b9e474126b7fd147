"""The command line."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.errors import TreadleError
from treadle.options import DEFAULT_MODEL
from treadle_tui import terminal
from treadle_tui.flags import engine_options, job_defaults, single_job, with_field_flags
from treadle_tui.launch import Mode, launch
from treadle_tui.plan import Plan, read_prompt_sets
from treadle_tui.session import ExitStatus

app = typer.Typer(
    help="Run many generation jobs at once on a local language model, and watch each one live.\n\n"
    "With no command, Treadle does [bold]run[/] on its bundled stress set, and takes the same flags.",
    add_completion=False,
    pretty_exceptions_enable=False,  # they can print local variables, and so prompts
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
@with_field_flags
def run(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE", help="Plain text with a prompt a line, or JSONL; - is stdin."),
    ] = None,
    model: Annotated[str, typer.Option("--model", "-m", help="A hub name or a folder.")] = DEFAULT_MODEL,
    ui: Annotated[Mode, typer.Option(help="With no terminal, dashboard becomes lines.")] = "dashboard",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write each result here, as a JSON line.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write the run's figures here, as JSON.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace those files if they exist.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print each prompt as the model would see it, and stop.")
    ] = False,
    **flags: Any,
) -> None:
    """Run prompt files, or with none the bundled stress set."""
    options = engine_options(flags)
    prompt_sets = read_prompt_sets(files or [], single_job(flags), job_defaults(flags))
    plan = Plan(model, options, prompt_sets, output, report, overwrite)
    if dry_run:
        from treadle_tui.dry_run import print_prompts

        raise typer.Exit(print_prompts(plan))
    plan.check_paths(files or [])
    raise typer.Exit(launch(plan, ui))


@app.command()
def doctor() -> None:
    """Show what this computer offers, and check the native kernels."""
    from treadle_tui import doctor

    raise typer.Exit(doctor.run())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a model writes any script, whatever the locale
    arguments = sys.argv[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in {"-h", "--help"}):
        arguments.insert(0, "run")
    try:
        app(arguments, prog_name="treadle")
    except TreadleError as error:
        terminal.complain(str(error))
        sys.exit(ExitStatus.BAD_INPUT)
