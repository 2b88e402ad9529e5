"""Write docs/reference.md from the commands' own declarations: `make docs`."""

import click

from shardrun.cli import COMMANDS, shardrun
from shardrun.config.settings import OPTIONS
from tests.lab import ROOT

PAGE = ROOT / "docs/reference.md"

INTRODUCTION = """# Reference

<!-- Made by `make docs` from the commands' declarations. -->

A first word that names a command is that command, so a folder called `status` is `./status`. Exit codes are in
[When things go wrong](failures.md).

## Settings

Each option of a run comes from the first of these that gives it; `-o` values are merged, key by key.

| Source | Example |
| --- | --- |
| a flag, or a keyword of `shardrun.run` | `--workers-per-gpu 2`, `workers_per_gpu=2` |
| a variable | `SHARDRUN_WORKERS_PER_GPU=2`, `SHARDRUN_OPTION="top_k=3 size=256"` |
| `./shardrun.toml`, or the file in `--config` or `SHARDRUN_CONFIG` | `workers_per_gpu = 2`, `option = {top_k = 3}` |

An option marked + can be repeated, or be a list in TOML and Python. Paths are relative to the working folder. A TIME is
`90`, `90s`, `10m`, `3h50m` or `03:50:00`. An unknown key in the file is an error.

For completion with Tab, put `eval "$(_SHARDRUN_COMPLETE=bash_source shardrun)"` in `~/.bashrc` (bash 4.4 or later),
or the same with `zsh_source` in `~/.zshrc`. In fish, run `_SHARDRUN_COMPLETE=fish_source shardrun | source`.
"""


def table(options, title="Option"):
    yield f"\n| {title} | |\n| --- | --- |"
    for option in options:
        name = ", ".join(option.opts) + ("" if option.is_flag else f" {option.metavar or option.name.upper()}")
        yield f"| `{name}`{' +' * option.multiple} | {option.help.replace('|', ' or ')} |"


def lines():
    yield INTRODUCTION.rstrip()
    for name in COMMANDS:
        command = shardrun.get_command(None, name)
        usage = " ".join(command.collect_usage_pieces(click.Context(command)))
        yield f"\n## {name}\n\n`shardrun {name} {usage}`: {click.unstyle(' '.join(command.help.split()))}"
        options = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
        if name != "run":
            if own := [each for each in options if each.name not in (*OPTIONS, "config")]:
                yield from table(own)
            continue
        for group in dict.fromkeys(each.group for each in OPTIONS.values()):
            yield from table((each for each in options if getattr(each, "group", "Other") == group), group)


def text():
    return "\n".join(lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
