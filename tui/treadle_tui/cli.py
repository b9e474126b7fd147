"""The command line."""

import io
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.commands import BREAKPOINT_FORMS
from treadle.errors import OptionError, TreadleError
from treadle.network.server.settings import Settings
from treadle.network.system import KEY_VARIABLE, checked_key, require
from treadle.options import DEFAULT_MODEL, BackendName, CacheFormat, Device, WeightFormat
from treadle.runs.export import ExportFormat
from treadle.runs.files.prompts import PromptSet, Reading
from treadle.runs.report import Questions
from treadle.runs.schedule import Load
from treadle.runs.synthetic import DEFAULT_COUNT, synthetic_entries
from treadle_tui import run_flags, sources, terminal
from treadle_tui.flags import ENGINE_FLAGS, engine_options, job_defaults, single_job, with_field_flags
from treadle_tui.launch import Outputs, launch
from treadle_tui.plan import Plan, check_paths, read_prompt_sets
from treadle_tui.session import ExitStatus
from treadle_tui.watching import Mode, Watching

app = typer.Typer(
    help="Run many generation jobs at once on a local language model, and watch each one live.\n\n"
    "With no command, Treadle does [bold]run[/] on the files named, or on its bundled stress set.",
    add_completion=False,
    pretty_exceptions_enable=False,  # they can print local variables, and so prompts
    context_settings={"help_option_names": ["-h", "--help"]},
)

USUAL = Settings(model=DEFAULT_MODEL)
ModelFlag = Annotated[
    str | None,
    typer.Option("--model", "-m", help="A hub name, a folder or a GGUF file.", show_default=DEFAULT_MODEL),
]
UiFlag = Annotated[
    Mode,
    typer.Option(help="step is the debugger. With no terminal it prints JSON, and dashboard becomes lines."),
]
BreakFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--break", metavar="WHEN", help=f"Halt the engine at {BREAKPOINT_FORMS}; JOB: before it names a job."
    ),
]


@app.command("debug", help="Like run, but halted before the first step.")
@app.command()
@with_field_flags
def run(
    context: typer.Context,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE", help="Text, JSON, JSONL, CSV, TSV or Parquet; - is stdin."),
    ] = None,
    model: ModelFlag = None,
    ui: UiFlag = "dashboard",
    breaks: BreakFlag = None,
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
    url: sources.Url = None,
    replicas: sources.ReplicaCount = None,
    ray_address: sources.RayAddress = None,
    **flags: Any,
) -> None:
    """Run prompt files, or with none the bundled stress set. The same command resumes a run."""
    files, options, defaults, job = files or [], engine_options(flags), job_defaults(flags), single_job(flags)
    questions = run_flags.questions(goodput, metric_percentiles, by)
    destination = sources.destination(url, replicas, ray_address, options)
    halted = context.info_name == "debug"
    if (halted or breaks or ui == "step") and (url or replicas):
        raise OptionError("the debugger needs the engine in this process, so it takes no --url or --replicas")
    if dry_run and url:
        raise OptionError(
            "--dry-run shows prompts as Treadle's own engine would see them, so it takes no --url"
        )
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
    plan = Plan(destination.model(model), options, prompt_sets, defaults, load, destination)
    if dry_run:
        from treadle_tui.dry_run import print_prompts

        raise typer.Exit(print_prompts(plan))
    check_paths(files, "a prompt file", {"--output": output, "--report": report_file, "--html": html})
    outputs = Outputs(output, report_file, html, questions, overwrite, retry_errors)
    raise typer.Exit(launch(plan, outputs, Watching.chosen(ui, breaks, halted=halted)))


@app.command()
@partial(with_field_flags, single_job=False)
def chat(
    model: ModelFlag = None,
    breaks: BreakFlag = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Add each result to this file. By default, in the data folder."),
    ] = None,
    overwrite: run_flags.Overwrite = False,
    url: sources.Url = None,
    **flags: Any,
) -> None:
    """Type prompts, and watch each as a row. The flags of jobs are the settings to begin with."""
    options = engine_options(flags)
    destination = sources.destination(url, None, None, options)
    if breaks and url:
        raise OptionError("the debugger needs the engine in this process, so it takes no --url")
    plan = Plan(destination.model(model), options, [], job_defaults(flags), Load(), destination)
    outputs = Outputs(output, None, None, Questions(), overwrite, retry_errors=False)
    raise typer.Exit(launch(plan, outputs, Watching.chosen("dashboard", breaks, chatting=True)))


@app.command()
def replay(
    results: Annotated[Path, typer.Argument(help="A results file.")],
    id: Annotated[str, typer.Argument(help="The job's id.")],
    choice: Annotated[int | None, typer.Option(help="Which of its samples, from 0.")] = None,
    occurrence: Annotated[int | None, typer.Option(help="Which of its repeats, from 0.")] = None,
    level: Annotated[int | None, typer.Option(help="Which level of a sweep, from 0.")] = None,
    position: Annotated[int | None, typer.Option(help="Which place in the input, from 1.")] = None,
    ui: UiFlag = "print",
    breaks: BreakFlag = None,
    model: Annotated[str | None, typer.Option("--model", "-m", help="In place of the recorded one.")] = None,
    weights: Annotated[WeightFormat | None, typer.Option(help="Likewise.")] = None,
    kv: Annotated[CacheFormat | None, typer.Option(help="Likewise.")] = None,
    device: Annotated[Device | None, typer.Option(help="Likewise.")] = None,
    backend: Annotated[BackendName | None, typer.Option(help="Likewise.")] = None,
    threads: Annotated[int | None, typer.Option(help=ENGINE_FLAGS["threads"])] = None,
    cache_tokens: Annotated[int | None, typer.Option(help=ENGINE_FLAGS["cache_tokens"])] = None,
    draft: Annotated[str | None, typer.Option(help=ENGINE_FLAGS["draft"])] = None,
) -> None:
    """Run one recorded job again, alone. The exit status is 1 if its tokens differ from the record."""
    from treadle_tui import replay

    wanted = {"choice": choice, "occurrence": occurrence, "level": level, "position": position}
    record = replay.find(results, id, wanted)
    overrides: dict[str, object] = {"weights": weights, "kv": kv, "device": device, "backend": backend}
    overrides |= {"threads": threads, "cache_tokens": cache_tokens, "draft": draft}
    watching = Watching.chosen("dashboard" if breaks and ui == "print" else ui, breaks)
    raise typer.Exit(replay.replay(record, model, overrides, watching))


@app.command()
@partial(with_field_flags, single_job=False)
def serve(
    model: ModelFlag = None,
    ui: UiFlag = "dashboard",
    breaks: BreakFlag = None,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a key.")] = USUAL.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = USUAL.port,
    api_key: Annotated[
        str | None, typer.Option(envvar=KEY_VARIABLE, help="What clients must send as their bearer token.")
    ] = None,
    served_model_name: Annotated[str | None, typer.Option(help="What clients call the model.")] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FOLDER", help="A LoRA adapter that clients may name.")
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, help="The most jobs, running or waiting. More are answered with 429.")
    ] = USUAL.max_queue,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Add each result to this file. By default, keep none."),
    ] = None,
    overwrite: run_flags.Overwrite = False,
    report_file: run_flags.ReportFlag = None,
    **flags: Any,
) -> None:
    """Serve the OpenAI API, and show every client's jobs. The flags of jobs are defaults for their calls."""
    require("serve", "treadle serve", "starlette", "uvicorn", "httptools", "prometheus_client")
    from treadle_tui import serve

    settings = Settings(
        model=model or DEFAULT_MODEL,
        options=engine_options(flags),
        name=served_model_name,
        host=host,
        port=port,
        api_key=checked_key(api_key),
        max_queue=max_queue,
        adapters=serve.named_adapters(adapter or []),
        defaults=job_defaults(flags),
    )
    check_paths([], "", {"--output": output, "--report": report_file})
    raise typer.Exit(serve.launch(settings, output, report_file, overwrite, Watching.chosen(ui, breaks)))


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


def _begins_a_run(word: str) -> bool:
    """A flag or a file's name. No command has a dot or a slash."""
    return word not in {"-h", "--help"} and (word.startswith("-") or "." in word or "/" in word)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a model writes any script, whatever the locale
    arguments = run_flags.with_limits_joined(sys.argv[1:])
    if arguments == ["--version"]:
        print("treadle", version("treadle"))
        return
    if not arguments or _begins_a_run(arguments[0]):
        arguments.insert(0, "run")
    try:
        app(arguments, prog_name="treadle")
    except TreadleError as error:
        terminal.complain(str(error))
        sys.exit(ExitStatus.BAD_INPUT)
