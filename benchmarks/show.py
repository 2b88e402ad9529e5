"""The results as Markdown tables and as a chart."""

from collections.abc import Iterator
from html import escape

from benchmarks.contests import Contest
from benchmarks.limits import Figure

_WIDTH, _LABELS, _BARS, _ROW = 720, 210, 400, 19


def contest_table(contests: list[Contest]) -> Iterator[str]:
    names = list(dict.fromkeys(name for contest in contests for name in contest.times))
    yield f"| Seconds, median | {' | '.join(names)} | Against the fastest peer | Target |"
    yield "| --- " * (len(names) + 3) + "|"
    for contest in contests:
        cells = (f"{contest.medians[name]:.2f}" if name in contest.times else "" for name in names)
        target = f"{contest.target:g} x" + ("" if contest.ratio >= contest.target else ", missed")
        yield f"| {contest.title}, {contest.items:,} | {' | '.join(cells)} | **{contest.ratio:.2f} x** | {target} |"
    yield from (f"\n{contest.title}: {contest.remark}" for contest in contests if contest.remark)
    difference = max(contest.difference for contest in contests)
    yield f"\nAll gave the same answers, within {100 * difference:.2g} % of the difference that is allowed."


def limit_table(figures: list[Figure]) -> Iterator[str]:
    yield "| Work | Measured | Target |\n| --- | --- | --- |"
    for figure in figures:
        yield f"| {figure.what} | {figure.measured} | {figure.target}{'' if figure.met else ', missed'} |"


def chart(contests: list[Contest]) -> str:
    """A bar for each entrant's items per second, with a line from its slowest run to its fastest."""
    parts, y = [], 6
    for contest in contests:
        y += _ROW + 6
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{escape(contest.title)}: items per second</text>')
        unit = _BARS * min(map(min, contest.times.values()))
        for name, median in sorted(contest.medians.items(), key=lambda pair: pair[1]):
            y += _ROW
            colour = "#1f6feb" if name == "shardrun" else "#8c959f" if name in contest.rivals else "#d0d7de"
            slowest, fastest = (_LABELS + unit / pick(contest.times[name]) for pick in (max, min))
            parts += [
                f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LABELS}" y="{y - 12}" width="{unit / median:.1f}" height="15" fill="{colour}"/>',
                f'<path d="M{slowest:.1f} {y - 4.5}H{fastest:.1f}" stroke="#24292f"/>',
                f'<text x="{fastest + 6:.1f}" y="{y}">{contest.items / median:,.0f}</text>',
            ]
    size = f'width="{_WIDTH}" height="{y + 14}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
