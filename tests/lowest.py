"""`make test-lowest`: install the oldest releases that pyproject.toml allows into this environment, and test with them.

There are two rounds, because an extra may need a newer release than shardrun alone does, and because the two builds of
ONNX Runtime cannot be installed together. Arguments go to pytest.
"""

import os
import platform
import subprocess
import sys
import tomllib
from importlib import invalidate_caches, metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parent.parent
_NOT_FOR_USERS = {"bench", "demo", "dev", "dev-recent"}
_TOOLS = ("packaging", "uv", "pytest", "pytest-timeout", "pytest-xdist", "onnx", "scikit-image")

_TESTS_OF_THE_DEPENDENCIES = (
    "tests/scenarios/test_main_job.py",
    "tests/scenarios/test_built_in.py",
    "tests/devices/test_nvml.py",
    "tests/devices/test_idle.py",
    "tests/inputs/test_jpeg.py",
    "tests/inputs/test_text.py",
    "tests/models/test_hub.py",
    "tests/models/timm",
    "tests/models/torch/test_runtime.py",
    "tests/models/torch/test_layers.py",
    "tests/report/test_page.py",
)
_TESTS_OF_THE_EXTRAS = (
    "tests/storage",
    "tests/formats",
    "tests/inputs/tables/test_arrow.py",
    "tests/inputs/tables/test_pieces.py",
    "tests/inputs/tables/test_workbooks.py",
    "tests/scenarios/test_with_input.py",
    "tests/inputs/test_audio.py",
    "tests/inputs/test_images.py",
    "tests/inputs/test_pages.py",
    "tests/inputs/test_png.py",
    "tests/inputs/test_tiff.py",
    "tests/inputs/test_video.py",
    "tests/models/hf/test_load.py",
    "tests/models/llm",
    "tests/models/onnx",
    "tests/models/speech",
)


def lower_bounds(project, extras):
    """Return the oldest release allowed of each package that the dependencies and these extras name on this machine."""
    lines = [*project["dependencies"], *(line for extra in extras for line in project["optional-dependencies"][extra])]
    bounds = {}
    for requirement in map(Requirement, lines):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        stated = [Version(each.version) for each in requirement.specifier if each.operator == ">="]
        if not stated:
            sys.exit(f"pyproject.toml gives {requirement.name} no lower bound with >=.")
        name = canonicalize_name(requirement.name)
        bounds[name] = max(*stated, bounds.get(name, Version("0")))
    return bounds


def check_installed(bounds):
    invalidate_caches()
    installed = {name: Version(Version(metadata.version(name)).public) for name in bounds}  # torch may end in +cpu
    wrong = [f"{name} is {found}, not {bounds[name]}" for name, found in installed.items() if found != bounds[name]]
    if wrong:
        sys.exit(f"Not at the lower bound: {'; '.join(wrong)}.")


def _install(bounds, extras):
    """Pins, since uv's `--resolution lowest-direct` takes the newest torchvision, and with it a new torch."""
    pins = [f"{name}=={version}" for name, version in bounds.items()]
    print("Installing", *pins, flush=True)
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--exact", "--python", sys.executable]
    if subprocess.call([*uv, "--editable", f".[{','.join(extras)}]", *pins, *_TOOLS], cwd=ROOT):
        sys.exit("The lower bounds cannot be installed. Each must name a release that goes with the others.")
    check_installed(bounds)


def _test(paths, arguments):
    # uv compiles nothing, so without saved bytecode each process would compile torch afresh.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    pytest = [sys.executable, "-m", "pytest", "-q"]
    return subprocess.call([*pytest, *arguments, *paths], cwd=ROOT, env=environment)


def main(arguments):
    if Path(sys.prefix).name != ".venv-lowest":
        sys.exit("This replaces the packages of the environment that it runs in. Run `make test-lowest`.")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    has_gpu_wheel = (sys.platform, platform.machine()) == ("linux", "x86_64")
    every = sorted(project["optional-dependencies"].keys() - _NOT_FOR_USERS - {"onnx" if has_gpu_wheel else "onnx-gpu"})

    _install(lower_bounds(project, ["onnx"]), ["onnx"])
    first = _test(_TESTS_OF_THE_DEPENDENCIES, arguments)
    _install(lower_bounds(project, every), [*every, "dev"])
    return _test(_TESTS_OF_THE_EXTRAS, arguments) or first


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
