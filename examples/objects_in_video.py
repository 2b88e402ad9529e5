"""Say when each kind of object is in view in a folder of videos. It needs the extra hf.

shardrun --model hf:facebook/detr-resnet-50 --frames 1s -o threshold=0.9 videos/ boxes/
python examples/objects_in_video.py boxes/
"""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    for output in sorted(Path(sys.argv[1]).rglob("*.jsonl")):
        times: dict[str, list[float]] = {}
        for frame in map(json.loads, output.read_text().splitlines()):
            for label in {box["label"] for box in frame.get("result", ())}:
                times.setdefault(label, []).append(frame["time"])
        for label, seen in sorted(times.items()):
            print(f"{output.stem}: {label} at {', '.join(f'{time:g} s' for time in seen)}")
