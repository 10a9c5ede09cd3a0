"""The `rollyard` program: its list of commands, and its entry point.

Each command imports what it needs late, so that help and errors come at once.
"""

import gc
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from rollyard.cli import (
    model_commands,
    report_command,
    run_commands,
    server_commands,
    snapshot_commands,
    track_command,
    tune_command,
)
from rollyard.core.errors import Interrupted

app = typer.Typer(
    help="Tune, train and ship RL policies, in runs that survive preemption.",
    epilog="A first run: rollyard run cartpole",
    rich_markup_mode=None,  # rich's tables cut long keys short
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "check": run_commands.check,
    "tune": tune_command.tune,
    "run": run_commands.run,
    "presets": run_commands.presets,
    "list": run_commands.list_runs,
    "show": run_commands.show,
    "evaluate": snapshot_commands.evaluate,
    "rollout": snapshot_commands.rollout,
    "verify": run_commands.verify,
    "report": report_command.report,
    "track": track_command.track,
    "export": snapshot_commands.export,
    "compare": model_commands.compare,
    "promote": model_commands.promote,
    "rollback": model_commands.rollback,
    "models": model_commands.models,
    "cancel": run_commands.cancel,
    "gc": run_commands.gc,
    "deploy": server_commands.deploy,
    "up": server_commands.up,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"rollyard {version('rollyard')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    from rollyard.core.keras_import import skip_optional_packages
    from rollyard.envs.portable import env_subprocesses
    from rollyard.tasks.jobs.watchdog import exit_despite_threads

    skip_optional_packages()
    env_subprocesses.supervise()
    received: list[Interrupted] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(Interrupted(number))
        raise received[-1]

    try:
        signal.signal(signal.SIGTERM, interrupt)
        app(prog_name="rollyard")
    except Exception:
        if not received:
            raise
        # It came outside a command's work, or a library that was loading wrapped it in an error.
        typer.echo(received[0], err=True)
        sys.exit(received[0].exit_code)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # from here on, nobody would catch it
        ending = sys.exception()
        exit_despite_threads(int(ending.code or 0) if isinstance(ending, SystemExit) else 1)
        gc.freeze()  # collecting all of TensorFlow's objects on the way out would take seconds
