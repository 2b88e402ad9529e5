"""Numbers and lists for people."""

import math
from collections.abc import Sequence


def duration(seconds: float) -> str:
    """Two units at most: 4.2s, 3m07s, 5h12m, 500d03h."""
    if seconds < 59.5:
        return f"{seconds:.2g}s"
    whole = round(seconds)
    for large, small, size, part in (("d", "h", 86400, 3600), ("h", "m", 3600, 60)):
        if whole >= size:
            return f"{whole // size}{large}{whole % size // part:02}{small}"
    return f"{whole // 60}m{whole % 60:02}s"


def size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def rate(per_second: float, unit: str = "item") -> str:
    if 0 < per_second < 0.5:
        return f"{duration(1 / per_second)} {'an' if unit == 'item' else 'a'} {unit}"
    return f"{per_second:,.{0 if per_second >= 100 else 1}f} {unit}s/s"


def tokens(prompt_tokens: float, completion_tokens: float, cost: float | None = None) -> str:
    priced = "" if cost is None else f", which cost {amount(cost)}"
    return f"{prompt_tokens:,.0f} tokens in prompts and {completion_tokens:,.0f} in answers{priced}"


def amount(value: float, is_money: bool = True) -> str:
    """Money has no currency, since `--price` names none. A small sum keeps two digits that are not zero."""
    if not is_money:
        return f"{value:,.0f} tokens"
    return f"{value:,.{max(2, 1 - math.floor(math.log10(value))) if value > 0 else 2}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(values: Sequence[str], most: int, separator: str = " ") -> str:
    """Join the first values, with an ellipsis in place of any others."""
    return separator.join([*values[:most], "…"] if len(values) > most else values)
