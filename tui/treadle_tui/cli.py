"""The command line."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.errors import OptionError, TreadleError
from treadle.options import DEFAULT_MODEL
from treadle.runs.export import ExportFormat
from treadle.runs.files.prompts import PromptSet, Reading
from treadle.runs.schedule import Load
from treadle.runs.synthetic import DEFAULT_COUNT, synthetic_entries
from treadle_tui import run_flags, terminal
from treadle_tui.flags import engine_options, job_defaults, single_job, with_field_flags
from treadle_tui.launch import Mode, Outputs, launch
from treadle_tui.plan import Plan, check_paths, read_prompt_sets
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
        typer.Argument(metavar="FILE", help="Text, JSON, JSONL, CSV, TSV or Parquet; - is stdin."),
    ] = None,
    model: Annotated[str, typer.Option("--model", "-m", help="A hub name or a folder.")] = DEFAULT_MODEL,
    ui: Annotated[Mode, typer.Option(help="With no terminal, dashboard becomes lines.")] = "dashboard",
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The results file; it is resumed. By default, in the data folder."
        ),
    ] = None,
    overwrite: run_flags.Overwrite = False,
    retry_errors: Annotated[
        bool, typer.Option("--retry-errors", help="Run the file's failed and cancelled jobs again.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print each prompt as the model would see it, and stop.")
    ] = False,
    file_format: run_flags.FormatFlag = None,
    field: run_flags.FieldFlag = None,
    request_rate: run_flags.RequestRate = "inf",
    burstiness: run_flags.Burstiness = 1.0,
    max_concurrency: run_flags.MaxConcurrency = None,
    num_prompts: run_flags.NumPrompts = None,
    repeat: run_flags.Repeat = 1,
    shuffle: run_flags.Shuffle = False,
    num_warmups: run_flags.NumWarmups = 0,
    input_len: run_flags.InputLen = None,
    output_len: run_flags.OutputLen = None,
    prefix_len: run_flags.PrefixLen = 0,
    report_file: run_flags.ReportFlag = None,
    html: run_flags.HtmlFlag = None,
    goodput: run_flags.Goodput = None,
    metric_percentiles: run_flags.Percentiles = run_flags.DEFAULT_PERCENTILES,
    by: run_flags.By = None,
    **flags: Any,
) -> None:
    """Run prompt files, or with none the bundled stress set. The same command resumes a run."""
    files, options, defaults, job = files or [], engine_options(flags), job_defaults(flags), single_job(flags)
    questions = run_flags.questions(goodput, metric_percentiles, by)
    load = Load(
        levels=run_flags.levels(request_rate, max_concurrency),
        burstiness=run_flags.checked_burstiness(burstiness),
        num_prompts=num_prompts,
        repeat=repeat,
        shuffle=shuffle,
        num_warmups=num_warmups,
        seed=options.seed,
    )
    if output_len:
        defaults |= {"max_new_tokens": output_len, "ignore_eos": True}
    if input_len and (files or job):
        raise OptionError("--input-len makes its own prompts, so it takes no others")
    if input_len:
        entries = synthetic_entries(
            num_prompts or DEFAULT_COUNT, input_len, prefix_len, options.seed, defaults
        )
        prompt_sets = [PromptSet("synthetic", "random tokens", entries)]
    elif prefix_len:
        raise OptionError("--prefix-len belongs to the prompts of --input-len")
    else:
        prompt_sets = read_prompt_sets(files, job, Reading(defaults, file_format, field))
    plan = Plan(model, options, prompt_sets, defaults, load)
    if dry_run:
        from treadle_tui.dry_run import print_prompts

        raise typer.Exit(print_prompts(plan))
    check_paths(files, "a prompt file", {"--output": output, "--report": report_file, "--html": html})
    raise typer.Exit(launch(plan, Outputs(output, report_file, html, questions, overwrite, retry_errors), ui))


@app.command()
def report(
    results: Annotated[Path, typer.Argument(help="A results file, finished or not.")],
    other: Annotated[Path | None, typer.Argument(help="Another, to set beside it.")] = None,
    export: Annotated[
        Path | None, typer.Option(help="Write the results here in input order; - is stdout.")
    ] = None,
    export_format: Annotated[
        ExportFormat | None, typer.Option(help="By default csv for a name that ends so, or else jsonl.")
    ] = None,
    overwrite: run_flags.Overwrite = False,
    report_file: run_flags.ReportFlag = None,
    html: run_flags.HtmlFlag = None,
    goodput: run_flags.Goodput = None,
    metric_percentiles: run_flags.Percentiles = run_flags.DEFAULT_PERCENTILES,
    by: run_flags.By = None,
) -> None:
    """Show the report of one run, or of two side by side, and export results."""
    from treadle_tui.report.command import export_results, report_on

    paths = [results, other] if other else [results]
    questions = run_flags.questions(goodput, metric_percentiles, by)
    check_paths(paths, "a results file", {"--export": export, "--report": report_file, "--html": html})
    if export_format and not export:
        raise OptionError("--export-format needs --export FILE")
    if export and other:
        raise OptionError("--export takes one results file")
    if export:
        export_results(results, export, export_format, overwrite)
    if report_file or html or not export:
        report_on(paths, questions, report_file, html, overwrite)


@app.command()
def doctor() -> None:
    """Show what this computer offers, and check the native kernels."""
    from treadle_tui import doctor

    raise typer.Exit(doctor.run())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a model writes any script, whatever the locale
    arguments = run_flags.with_limits_joined(sys.argv[1:])
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in {"-h", "--help"}):
        arguments.insert(0, "run")
    try:
        app(arguments, prog_name="treadle")
    except TreadleError as error:
        terminal.complain(str(error))
        sys.exit(ExitStatus.BAD_INPUT)
