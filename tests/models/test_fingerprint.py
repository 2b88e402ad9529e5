import hashlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from shardrun.config.settings import Settings
from shardrun.job.protocol.manifest import Manifest
from shardrun.models.fingerprint import fingerprint
from shardrun.models.spec import parse_model
from shardrun.runner.run_manifest import before_loading


def closure(value):
    return lambda path: value


def bound(value):
    return partial(print, value)


def facts(model):
    return fingerprint(parse_model(model, None, {}), model)[0]


@pytest.mark.parametrize("make", [closure, bound])
@pytest.mark.parametrize(
    ("one", "other"),
    [
        (["cat"], ["dog"]),
        ({"size": 1}, {"size": 2}),
        ({"a", "b"}, {"a", "c"}),
        ((Path("a"),), (Path("b"),)),
        ({(1, 2): 1, "a": 1}, {(1, 3): 1, "a": 1}),
        (np.zeros(2000), np.eye(1, 2000, 1000)[0]),
        (np.float32(0.5), np.float32(0.9)),
    ],
)
def test_the_values_that_a_model_was_made_with_tell_it_from_another(make, one, other):
    assert facts(make(one)) == facts(make(one)) != facts(make(other))


def test_a_secret_among_them_is_not_shown():
    assert "hunter2" not in str(facts(closure({"api_key": "hunter2"})))


def test_a_job_goes_on_whichever_words_its_release_took_for_secrets():
    """The released one showed this header, and hid the word that follows an Authorization header."""

    def now(key, last="plain"):
        words = ["cat", f"X-Api-Key: {key}", "Authorization: a", last]
        return before_loading(Settings(), parse_model(None, None, {}, words), "in", None)

    def hidden(word):
        return {"text": "***", "content": hashlib.pbkdf2_hmac("sha256", word.encode(), b"shardrun", 100_000).hex()}

    words = [{"text": "cat"}, {"text": "X-Api-Key: hunter2"}, hidden("Authorization: a"), hidden("plain")]
    before = Manifest({}, {f"word {at}": fact for at, fact in enumerate(words)})
    assert "hunter2" not in before.title + before.encode().decode()
    assert before.model_change(now("hunter2")) is None
    assert "another value of word 1" in before.model_change(now("hunter3"))
    assert before.model_change(now("hunter2", "other"))


def test_a_file_counts_by_its_content_even_after_a_flag_like_a_secrets(tmp_path):
    def now(content):
        (file := tmp_path / "answers").write_text(content)
        return before_loading(Settings(), parse_model(None, None, {}, ["cat", "--key", str(file)]), "in", None)

    assert now("one").model_change(now("two"))


@pytest.mark.parametrize("option", [{"fast_paths": False}, {"precision": "auto"}, {"precision": "FP32"}])
def test_fast_paths_may_differ_between_machines_but_a_handlers_option_of_that_name_may_not(option):
    for model, is_free in (("timm:resnet18", True), ("json:dumps", False)):
        plain, off = (fingerprint(parse_model(model, None, options))[0] for options in ({}, option))
        assert (plain == off) == is_free


@pytest.mark.parametrize(("recorded", "stated", "goes_on"), [
    (None, "fp32", True), ("fp32", None, True), ("fp32", "fp32", True), ("fp32", "auto", True), ("fp16", "fp16", True),
    ("fp32", "fp16", False), ("fp16", None, False), (None, "bf16", False),
])  # fmt: skip
def test_a_job_that_recorded_float32_goes_on_under_auto(recorded, stated, goes_on):
    def manifest(precision, before=None):
        spec = parse_model("timm:resnet18", None, {"precision": precision} if precision else {})
        return before_loading(Settings(), spec, "in", before)

    before = manifest(None)
    before.model.update({"-o precision": {"text": recorded}} if recorded else {})
    now = manifest(stated, before)
    assert (before.model_change(now) is None, before.model == now.model) == (goes_on, goes_on)
