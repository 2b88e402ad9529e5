"""A function is enough: it gets a path, and what it returns is saved as JSON.

shardrun --model examples/count_words.py:count_words texts/ counts/
"""

from pathlib import Path


def count_words(path: Path) -> dict[str, int]:
    return {"words": len(path.read_text().split())}
