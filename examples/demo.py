"""Classify the photos that scikit-image ships, with two runners at once, and print the labels."""

import json
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "motorcycle_right.png", "rocket.jpg"]


def main(folder: Path) -> int:
    source, out = folder / "in", folder / "out"
    shutil.rmtree(out, ignore_errors=True)
    source.mkdir(parents=True, exist_ok=True)
    for name in PHOTOS:
        (source / name).write_bytes(files("skimage.data").joinpath(name).read_bytes())

    print(f"Starting this twice, as if on two machines: shardrun {source} {out}\n", flush=True)
    command = [sys.executable, "-m", "shardrun", str(source), str(out)]
    runners = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    for number, runner in enumerate(runners, 1):
        for line in runner.stderr or ():
            print(f"runner {number}: {line}", end="", flush=True)
    if code := max(abs(runner.wait()) for runner in runners):
        return code

    print()
    for name in PHOTOS:
        best = json.loads((out / f"{name}.json").read_text())["predictions"][0]
        print(f"{name:<22} {best['score']:.2f}  {best['label']}")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo")))
