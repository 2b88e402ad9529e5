"""Timed pieces of text as SubRip (.srt) or WebVTT (.vtt)."""

import html
from collections.abc import Iterable


def subtitles(cues: Iterable[tuple[float, float, str]], kind: str) -> str:
    """A blank line would end a cue and an arrow begin one, so each text is one line with no arrow in it."""
    blocks = ["WEBVTT"] if kind == "vtt" else []
    spoken = ((start, end, " ".join(text.split())) for start, end, text in cues if text.strip())
    for number, (start, end, text) in enumerate(spoken, 1):
        if kind == "vtt":
            blocks.append(f"{_clock(start, '.')} --> {_clock(end, '.')}\n{html.escape(text, quote=False)}")
        else:
            blocks.append(f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n{text.replace('-->', '->')}")
    return "".join(f"{block}\n\n" for block in blocks)


def _clock(seconds: float, mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"
