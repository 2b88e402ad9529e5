import sys

import pytest

from shardrun.cluster.activation import refuse_another_python
from shardrun.errors import UsageError


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "envs/my env"))


@pytest.mark.parametrize(
    "line",
    [
        "conda activate other",
        "conda activate",
        "micromamba activate -n other",
        "/opt/conda/bin/conda activate /data/env",
        "source activate other",
        "source /opt/conda/bin/activate other",
        "source ~/venv/bin/activate",
        '. "$HOME/a b/bin/activate"',
        "workon other",
        "pyenv activate other",
    ],
)
def test_another_python_is_refused_with_the_command_to_run(line):
    with pytest.raises(UsageError, match="activates another Python") as refused:
        refuse_another_python(["conda activate 'my env'", f"module load cuda; {line} && nvidia-smi"])
    assert f"Run `{line}` here first" in str(refused.value)


@pytest.mark.parametrize(
    "line",
    [
        "module load python/3.11 cuda",
        "conda activate 'my env'",
        'conda activate other; source "$HOME/envs/my env/bin/activate"',
        "source /opt/conda/bin/activate 'my env'",
        "conda activate $CHOSEN_ON_THE_NODE",
        "echo conda activate other",
        "source activate_licence.sh",
        "conda deactivate",
    ],
)
def test_this_python_and_what_cannot_be_told_pass(line):
    refuse_another_python([line])
