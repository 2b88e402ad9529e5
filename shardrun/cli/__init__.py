"""The `shardrun` command. Each subcommand has a file of its own."""

import contextlib
import importlib
import os
import sys
from typing import Any, NoReturn

import click
from click.shell_completion import CompletionItem

from shardrun._version import __version__
from shardrun.console import messages
from shardrun.errors import ShardrunError, suggest

COMMANDS = ("run", "status", "retry", "redo", "clean", "collect", "report", "doctor", "submit", "cancel")


class _Commands(click.Group):
    """A first word that names no command belongs to `run`. A command's file is imported only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(importlib.import_module(f"shardrun.cli.{cmd_name}"), cmd_name) if cmd_name in COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*COMMANDS, "-h", "--help", "--version"):
            if not ctx.resilient_parsing:
                _refuse_a_mistyped_command(args)
            args = ["run", *args]
        return super().parse_args(ctx, args)

    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage("shardrun", "[OPTIONS] IN OUT [-- COMMAND...]")
        formatter.write_usage("shardrun", "COMMAND [ARGUMENTS]", prefix="       ")

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        run = self.get_command(ctx, "run")
        assert run
        run.format_options(ctx, formatter)
        self.format_commands(ctx, formatter)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        run = self.get_command(ctx, "run")
        assert run
        if incomplete.startswith("-"):
            return run.shell_complete(ctx, incomplete)
        return super().shell_complete(ctx, incomplete) or [CompletionItem(incomplete, type="file")]

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with messages():
                return super().invoke(ctx)
        except ShardrunError as error:
            _fail(str(error), error.exit_code)
        except click.UsageError as error:
            name = error.ctx.command.name if error.ctx else None
            command = f"shardrun {name}" if name in COMMANDS[1:] else "shardrun"
            _fail(f"{error.format_message()}\nSee {command} --help.", 2)
        except KeyboardInterrupt:
            sys.exit(130)


def _refuse_a_mistyped_command(args: list[str]) -> None:
    """With --follow, which a settings file may hold too, an IN that does not exist is waited for."""
    if not args[0].isalpha() or os.path.lexists(args[0]) or any(w.startswith(("--follow", "--config")) for w in args):
        return
    from shardrun.config.loading import gather

    with contextlib.suppress(ShardrunError):
        if gather({})[0].follow:
            return
    hint = suggest(args[0], COMMANDS) or f"\nThe commands are {', '.join(COMMANDS)}."
    _fail(f"There is no command {args[0]!r}, and no IN of that name.{hint}", 2)


def _fail(message: str, code: int) -> NoReturn:
    from shardrun.cli.options import show_error

    show_error(message)
    sys.exit(code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="shardrun %(version)s")
def shardrun() -> None:
    """Run a model over every file in the folder IN, and write the results to OUT.

    Start the same command again, or on more machines, at any time: they share the work through OUT alone.
    Every option can also be set as SHARDRUN_NAME, or in ./shardrun.toml.
    """


def main() -> None:
    if os.name == "nt":
        _fail("shardrun needs Linux or macOS. On Windows, run it in WSL.", 2)
    shardrun(prog_name="shardrun")
