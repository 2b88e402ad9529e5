"""Refuse a `--setup` that activates another Python, whose packages the model would not find."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from shardrun.errors import UsageError

_ACTIVATES = re.compile(
    r"""(?:^|[;&|\n(]|\bthen\b)\s*(?:
        (?:source|\.)\s+(?P<path>[^;&|\n]*?)/bin/activate["']?(?=\s*(?:$|[;&|\n)#]))
      | (?:(?:\S*(?:conda|mamba)\s+|(?:source|\.)\s+(?:\S*/)?|pyenv\s+)activate|workon)["']?(?![\w./-])
        (?:[ \t]+-\S+)*(?:[ \t]+(?P<name>"[^"]*"|'[^']*'|[^\s;&|)#]+))?
    )""",
    re.VERBOSE,
)


def refuse_another_python(setup: Sequence[str]) -> None:
    """The code is only read, since it is meant for a compute node. Its last activation counts."""
    if not (found := [*_ACTIVATES.finditer("\n".join(setup))]):
        return
    last, own = found[-1], Path(sys.prefix)
    place = os.path.expanduser(os.path.expandvars(re.sub("[\"']", "", last["path"] or last["name"] or "base")))
    if "$" in place or "`" in place:  # only the task can tell
        return
    if last["path"] or "/" in place:
        is_own = Path(place).resolve() == own.resolve()
    else:
        is_own = place == own.name or (place == "base" and (own / "condabin").is_dir())
    if not is_own:
        command = last[0].lstrip(";&|(\n ").removeprefix("then").strip()
        raise UsageError(
            f"--setup activates another Python, but tasks run the model in this one, from {own}.\n"
            f"Run `{command}` here first, with shardrun installed there, and then submit."
        )
