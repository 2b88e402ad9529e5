"""The models that a job has had, and whose results it accepts."""

import json
from dataclasses import replace

import pytest

from shardrun.config.settings import Settings
from shardrun.errors import UsageError
from shardrun.job import migrate
from shardrun.job.protocol import layout
from shardrun.job.protocol.heartbeat import new_runner_id
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.session import Session
from shardrun.models.spec import parse_model
from shardrun.runner import run_manifest
from shardrun.storage import open_output


def llm(serve=None, **options):
    return run_manifest.before_loading(Settings(serve=serve), parse_model("llm:m", None, options), "in", None)


@pytest.fixture
def out(tmp_path):
    return open_output(str(tmp_path / "out"), fsync=False)


@pytest.fixture
def join(out):
    sessions = []

    def join(own, accept=False, recompute=False, stays=False, has_output=True):
        sessions.append(session := Session(out, new_runner_id(), 60, accept, print, lambda _: has_output, recompute))
        session.assumed = own
        try:
            session.register()
        finally:
            if not stays:
                session.leave()
        assert (session.joined, session.beat.model) == (Manifest.read(out), session.joined.digest)
        return session.joined

    yield join
    for session in sessions:
        session.leave()


def verdicts(job, made_by, source=None):
    return [job.usable(source or job)(made_by.id, is_cut_off) for is_cut_off in (False, True)]


def test_a_refusal_names_every_difference_and_both_answers(join):
    join(llm(seed=1, system="a"))
    with pytest.raises(UsageError, match=r"(?s)seed=1.*seed=2.*system=a.*no -o system.*--recompute.*--accept-change"):
        join(llm(seed=2))


def test_a_mix_stays_on_record_until_it_is_recomputed(join):
    first, second = join(llm(seed=1, system="a")), join(llm(seed=2, system="b"), accept=True)
    assert (second.epoch, verdicts(second, first), verdicts(second, second)) == (0, [first.id] * 2, [second.id] * 2)
    until = second.earlier[0]["until"]
    assert [second.model_at(until + by) for by in (-1, 1)] == [first.id, second.id]
    assert [each["options"]["seed"] for each in second.models()] == ["1", "2"]
    assert second.describe_mix({first.id, second.id}) == (
        "The results are mixed: some were made with seed=1, system=a, and some with seed=2, system=b."
    )
    pure = join(llm(seed=2, system="b"), recompute=True)
    assert (pure.id, pure.epoch, verdicts(pure, first)) == (second.id, 1, [None, None])
    assert pure.recomputed_at >= until


def test_recompute_is_idempotent_and_going_back_finds_the_old_results(join):
    first = join(llm(seed=1))
    second, again = (join(llm(seed=2), recompute=True) for _ in range(2))
    assert (second, second.epoch, verdicts(second, first)) == (again, 1, [None, None])
    back = join(llm(seed=1), recompute=True)
    assert (back.id, back.epoch, verdicts(back, first)) == (first.id, 2, [first.id] * 2)
    assert [each["id"] for each in back.models()] == [second.id, first.id]


@pytest.mark.parametrize(("own", "recompute"), [(llm(max_tokens=5, seed=1), True), (llm(max_tokens=9), False)])
def test_results_are_not_rejected_while_their_model_is_at_work(join, own, recompute):
    join(llm(max_tokens=5), stays=True)
    with pytest.raises(UsageError, match="A runner of another model is at work"):
        join(own, recompute=recompute)


def test_a_higher_limit_needs_no_flag_and_rejects_only_what_was_cut_off_in_a_mix_too(join):
    other, low = join(llm(max_tokens=5, seed=1)), join(llm(max_tokens=5), accept=True)
    high = join(llm(max_tokens=9))
    assert (high.epoch, verdicts(high, low), verdicts(high, other)) == (1, [high.id, None], [other.id, None])
    with pytest.raises(UsageError, match="max_tokens=9, and this run has max_tokens=5"):
        join(llm(max_tokens=5))
    unlimited = join(llm())
    later = join(llm(seed=3), accept=True)
    assert (verdicts(later, low), verdicts(later, unlimited)) == ([unlimited.id, None], [unlimited.id] * 2)


def test_a_job_without_results_forgets_a_typo_but_not_what_was_set_aside(join):
    join(llm(seed=0))
    first = join(llm(seed=1), has_output=False)
    assert first.earlier == []
    join(llm(seed=2), recompute=True)
    assert first.id in [each["id"] for each in join(llm(seed=3), has_output=False).earlier]


def test_served_weights_bind_once_they_are_known_and_the_id_stays(join, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.gguf").write_text(name)
    first = join(llm())
    assert join(llm(f"engine {tmp_path}/a.gguf")).id == join(llm()).id == first.id
    with pytest.raises(UsageError, match=r"a\.gguf.*b\.gguf"):
        join(llm(f"engine {tmp_path}/b.gguf"))


def test_another_job_gives_only_the_results_of_this_very_model(join):
    first, theirs = join(llm(seed=1)), join(llm(seed=2), accept=True)
    ours = replace(llm(seed=1), id="ours")
    assert (verdicts(ours, first, theirs), verdicts(ours, theirs, theirs)) == (["ours"] * 2, [None, None])
    assert verdicts(replace(ours, shape=ours.shape | {"suffix": ".md"}), first, theirs) == [None, None]


def test_a_folder_to_reuse_is_refused_unless_it_can_give_results(join, out, tmp_path):
    def reusable(own, into="new"):
        settings, spec = Settings(reuse=(out.location,)), parse_model("llm:m", None, {})
        return run_manifest.reusable(settings, spec, own, open_output(str(tmp_path / into)))

    with pytest.raises(UsageError, match="holds no job"):
        reusable(llm())
    job = join(llm(seed=1))
    assert reusable(llm(seed=1))[0][1] == job
    with pytest.raises(UsageError, match="OUT itself"):
        reusable(llm(seed=1), "out")
    with pytest.raises(UsageError, match="seed=1, and this run has seed=2"):
        reusable(llm(seed=2))
    out.overwrite(layout.JOB, replace(job, format=2).encode())
    with pytest.raises(UsageError, match="Run its own command once"):
        reusable(llm(seed=1))


@pytest.fixture
def handler(tmp_path, out):
    """Return what a run of a handler with a module and a folder would record."""
    (tmp_path / "w").mkdir()
    for name, text in {"h.py": "import settings", "settings.py": "A = 1"}.items():
        (tmp_path / name).write_text(text)
    spec = parse_model(f"{tmp_path}/h.py:f", None, {"weights": str(tmp_path / "w")})
    return spec, lambda: run_manifest.before_loading(Settings(), spec, "in", Manifest.read(out))


def test_a_folder_that_was_empty_when_the_job_began_never_counts(join, handler, tmp_path):
    _, own = handler
    join(own())
    for text in "ab":
        (tmp_path / "w/file").write_text(text)
        (tmp_path / "settings.py").write_text(f"A = {text}")
        assert "content" not in join(own(), recompute=True).model["-o weights"]


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_earlier_format_is_compared_by_its_own_digest_and_then_gains_the_new_facts(
    join, handler, out, tmp_path, is_edited
):
    spec, own = handler
    model = {label: fact for label, fact in own().model.items() if not label.startswith("code ")}
    shape = {name: value for name, value in own().shape.items() if name not in ("frames", "pages", "dpi", "cut")}
    record = {"format": 1, "shape": shape, "model": model, "source": migrate.source_digest(spec, None)}
    out.create(layout.JOB, json.dumps(record).encode())
    old = Manifest.read(out)
    (tmp_path / "w/file").write_text("x")
    if is_edited:
        (tmp_path / "h.py").write_text("import settings; B = 2")
        with pytest.raises(UsageError, match=r"another h\.py"):
            join(own())
    job = join(own(), accept=is_edited)
    assert (job.format, job.first_format, job.id == old.id, verdicts(job, old)) == (3, 1, not is_edited, [old.id] * 2)
    for name in ("settings.py", "w/file"):
        (tmp_path / name).write_text("A = 2")
    assert len(job.differences(own())) == 2
