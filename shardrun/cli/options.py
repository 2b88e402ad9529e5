"""Declare a run's options to click, for `run` and `submit`. Their values are parsed later, in `config`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from shardrun.config.settings import OPTIONS
from shardrun.errors import UsageError, indented

COMMAND = "shardrun.command"


class GroupedOption(click.Option):
    def __init__(self, *arguments: Any, group: str, **more: Any) -> None:
        super().__init__(*arguments, **more)
        self.group = group


class JobCommand(click.Command):
    """Takes IN, OUT and every option of a run, and keeps the words after `--` in `ctx.meta[COMMAND]`."""

    def __init__(self, name: str, params: list[click.Parameter], **more: Any) -> None:
        places = [
            click.Argument([name], metavar=shown, type=click.Path(readable=False))
            for name, shown in (("source", "IN"), ("out", "OUT"))
        ]
        config = GroupedOption(
            ["--config"], group="Other", metavar="FILE", type=click.Path(), help="Read settings from this TOML file."
        )
        super().__init__(name, params=[*params, *map(_declare, OPTIONS), config, *places], **more)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        ctx.meta[COMMAND] = args[at + 1 :]
        if at == len(args) - 1 and not ctx.resilient_parsing:
            raise click.UsageError("There is no command after --.", ctx)
        ctx.allow_extra_args = True
        if (extra := super().parse_args(ctx, args[:at])) and not ctx.resilient_parsing:
            words = f"{ctx.params['source']} {ctx.params['out']} {extra[0]}{' …' if len(extra) > 1 else ''}"
            fix = "\nGive the files' folder as IN. To choose among them, add a quoted glob: --include '*.jpg'."
            fix = "" if os.path.isdir(ctx.params["source"]) else fix
            raise click.UsageError(f"There is one IN and one OUT, but {len(extra) + 2:,} were given: {words}{fix}", ctx)
        return extra

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                groups.setdefault(getattr(parameter, "group", "Other"), []).append(row)
        for group in sorted(groups, key=lambda name: name == "Other"):
            with formatter.section(group):
                formatter.write_dl(groups[group], col_max=24)


def option(group: str, *names: str, **more: Any) -> Callable[[Any], Any]:
    return click.option(*names, cls=GroupedOption, group=group, **more)


def local_file(ctx: click.Context, parameter: click.Parameter, value: str | None) -> Path | None:
    """Refuse a URL where a local file is written. Taken as a path, s3://bucket/a would make a folder "s3:"."""
    from shardrun.storage import is_url, scrub

    if value is None:  # during shell completion
        return None
    if is_url(value):
        raise click.UsageError(f"The file is written on this machine, so it cannot be a URL: {scrub(value)}", ctx)
    return Path(value)


def given(values: dict[str, Any]) -> dict[str, Any]:
    """Leave out the options that were not typed, so that variables and the file can supply them."""
    typed = {name: value for name, value in values.items() if value not in (None, False, ())}
    return typed | {"command": click.get_current_context().meta[COMMAND]}


def _declare(name: str) -> GroupedOption:
    about = OPTIONS[name]
    names = [each for each in (about.short, about.flag, name) if each]
    if not about.metavar:
        return GroupedOption(names, group=about.group, help=about.help, is_flag=True)
    kind = click.Path(readable=False) if about.is_path else click.UNPROCESSED
    return GroupedOption(
        names, group=about.group, help=about.help, metavar=about.metavar, multiple=about.repeatable, type=kind
    )


def show_error(message: str) -> None:
    click.echo(f"Error: {indented(message)}", err=True)


def confirm(question: str, yes: bool) -> None:
    try:
        if yes or click.confirm(question, err=True):
            return
    except click.Abort:
        click.echo(err=True)
    raise UsageError("Nothing was removed. To go ahead without being asked, add --yes.")
