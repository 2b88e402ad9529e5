"""Models of pairs: rerankers and NLI, against sentence-transformers' `CrossEncoder` and the library's pipeline."""

import itertools
import shutil

import numpy as np
import pytest
import torch

from shardrun import ItemError, UsageError
from shardrun.inputs.tables.columns import find_columns
from shardrun.models.agreement import Agreement, Predictions
from shardrun.models.hf import files as hf_files
from tests.models.hf.support import build, build_plain, library, run, save_small_bert, write_json

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
IDENTITY, TANH = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"
NLI = {0: "contradiction", 1: "neutral", 2: "ENTAILMENT"}
WORDS = ["a", "good", "bad", "film", "query", "user", "bot"]


def words(count, start=0):
    return " ".join(itertools.islice(itertools.cycle(WORDS), start, start + count))


# The tiny model has room for 13 words, so neither text is cut, or either one, or both.
PAIRS = [(words(first), words(second, 3)) for first, second in itertools.product([1, 6, 7, 8, 12, 30], repeat=2)]


def rows(pairs):
    return [{"passage": second, "id": 1, "query": first} for first, second in pairs]


def best(results):
    return [each["predictions"][0]["score"] for each in results]


def cross_encoder(folder, **keywords):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu", **keywords)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_small_bert(tmp_path_factory.mktemp("m"), num_labels=1, sbert_ce_default_activation_function=IDENTITY)


@pytest.mark.parametrize("options", [{}, {"fast_paths": False}, {"max_length": 11}])
def test_pairs_are_scored_and_cut_as_cross_encoder_does(reranker, options):
    handler = build(reranker, column="query,passage", **options)
    assert bool(handler.fast_paths) == bool(handler.source.tokenizer) == options.get("fast_paths", True)
    limit = options.get("max_length", 16)
    batch = [handler.load(row) for row in rows(PAIRS)]
    expected = cross_encoder(reranker, max_length=limit).predict(PAIRS)
    np.testing.assert_allclose(best(handler.predict(batch)), expected, atol=1e-4)
    assert [each.is_cut_off for each in batch] == [len(" ".join(pair).split()) + 3 > limit for pair in PAIRS]


@pytest.mark.parametrize("config", [{}, {"sentence_transformers": {"activation_fn": TANH}}])
def test_the_activation_is_a_sigmoid_unless_another_is_declared(tmp_path, config):
    folder = save_small_bert(tmp_path / "m", num_labels=1, **config)
    results = run(build_plain(folder, column=["query", "passage"]), rows(PAIRS))
    np.testing.assert_allclose(best(results), cross_encoder(folder).predict(PAIRS), atol=1e-4)


def test_a_model_that_cross_encoder_saved_keeps_its_activation_limit_and_prompt(tmp_path):
    base = save_small_bert(tmp_path / "base", num_labels=1)
    prompts = {"prompts": {"q": "user "}, "default_prompt_name": "q"}
    cross_encoder(base, activation_fn=torch.nn.Tanh(), max_length=12, **prompts).save_pretrained(str(tmp_path / "m"))
    results = run(build_plain(tmp_path / "m", column="query,passage"), rows(PAIRS))
    np.testing.assert_allclose(best(results), cross_encoder(tmp_path / "m").predict(PAIRS), atol=1e-4)


def test_nli_gives_the_probability_of_each_class(tmp_path):
    folder = save_small_bert(tmp_path / "m", id2label=NLI, sentence_transformers={"activation_fn": IDENTITY})
    results = run(build_plain(folder, column="query,passage"), rows(PAIRS))
    pipe = library("text-classification", folder, top_k=None, truncation=True, max_length=16)
    expected = pipe([{"text": first, "text_pair": second} for first, second in PAIRS])
    for result, wanted in zip(results, expected, strict=True):
        assert [(each["label"], each["score"]) for each in result["predictions"]] == [
            (each["label"], pytest.approx(each["score"], abs=1e-4)) for each in wanted
        ]


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("m", {"num_labels": 1, "sbert_ce_default_activation_function": IDENTITY}),
        ("m", {"num_labels": 2, "sentence_transformers": {"activation_fn": IDENTITY}}),
        ("m", {"id2label": NLI}),
        ("bge-reranker-tiny", {"num_labels": 1}),
    ],
)
def test_a_model_of_pairs_is_never_given_one_text(tmp_path, name, config):
    folder = save_small_bert(tmp_path / name, **config)
    for options in ({}, {"column": "passage"}, {"column": ["a,b"]}):
        with pytest.raises(UsageError, match=r"(?s)compares two texts.*-o column=FIRST,SECOND"):
            build_plain(folder, **options)
    with pytest.raises(UsageError, match="compares two texts"):
        build_plain(folder, column="a,b").load({"a,b": "good"})


def test_other_models_take_one_text_and_a_lone_score_gets_a_notice(tmp_path, caplog):
    inherited = {"sbert_ce_default_activation_function": IDENTITY}
    retrained = save_small_bert(tmp_path / "reranker" / "a", problem_type="single_label_classification", **inherited)
    assert len(run(build_plain(retrained), ["good"])[0]["predictions"]) == 2
    assert not caplog.records
    assert 0 < best(run(build_plain(save_small_bert(tmp_path / "reranker" / "b", num_labels=1)), ["good"]))[0] < 1
    assert "If it compares two texts, give it both" in caplog.text
    embedder = save_small_bert(tmp_path / "c", "BertModel", num_labels=1, **inherited)
    write_json(embedder / "modules.json", [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_P"}])
    assert build_plain(embedder).task == "embed"


def test_a_cross_encoder_that_is_built_another_way_is_refused(tmp_path, reranker):
    folder = shutil.copytree(reranker, tmp_path / "m")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(UsageError, match="a chat template for its pairs"):
        build_plain(folder, column="query,passage")
    write_json(folder / "config_sentence_transformers.json", {"model_type": "CrossEncoder"})
    write_json(folder / "modules.json", [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_P"}])
    with pytest.raises(UsageError, match="a Pooling step"):
        build_plain(folder, column="query,passage")


def test_too_many_columns_stop_the_run_and_a_bad_row_fails_alone(bert, reranker):
    row = {"a": "good", "b": "bad", "c": "film"}
    with pytest.raises(UsageError, match=r"names 2 columns.* takes one text\."):
        build_plain(bert, "embed", column="a,b").load(row)
    with pytest.raises(UsageError, match=r"names 3 columns.* or a pair"):
        build_plain(bert, column="a,b,c").load(row)
    handler = build_plain(reranker, column="a,b")
    causes = [({"a": " "}, "in 'a': its cell is empty"), ({"b": None}, "in 'b': its value is null")]
    for bad, cause in [
        *((row | cells, cause) for cells, cause in causes),
        ({"a": "x"}, "no column 'b'"),
        ("x", "single"),
    ]:
        with pytest.raises(ItemError, match=cause):
            handler.load(bad)


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("b, A", ["b", "a"]),
        ("A,b", ["a,b"]),
        (["a", "b"], ["a", "b"]),
        ("city, state,a", ["City, State", "a"]),
        ("b,city, state", ["b", "City, State"]),
        (2024, ["2024"]),
    ],
)
def test_a_columns_own_name_may_have_a_comma(wanted, found):
    assert find_columns(["a", "b", "a,b", "City, State", "2024"], wanted) == found


@pytest.mark.parametrize("fast_paths", [True, False])
def test_each_chunk_of_the_second_text_is_scored_with_the_whole_first(reranker, fast_paths):
    handler = build(reranker, column="query,passage", chunk=12, fast_paths=fast_paths)
    for query, size in ((words(2), 7), (words(5), 4)):
        lines, chunks = zip(*handler.cutter.cut({"query": query, "passage": words(28)}, "row 0"), strict=True)
        assert "".join(line["text"] for line in lines) == words(28)
        assert {len(line["text"].split()) for line in lines} == {size}
        expected = cross_encoder(reranker).predict([(query, line["text"]) for line in lines])
        np.testing.assert_allclose(best(run(handler, chunks)), expected, atol=1e-4)
    with pytest.raises(ItemError, match="leaves no room"):
        list(handler.cutter.cut({"query": words(9), "passage": "good"}, "row 0"))


def test_half_precision_is_judged_by_logits_where_a_sigmoid_would_hide_a_change_of_order(tmp_path):
    def scored(logit):
        return Predictions([0], [1 / (1 + np.exp(-logit))], ["x"], [logit])

    measure = build_plain(save_small_bert(tmp_path / "m", num_labels=1), column="a,b").measure
    for error, holds in ((0.002, True), (0.2, False)):
        agreement = Agreement(measure)
        agreement.add([scored(-8)] * 64, [scored(-8 + error)] * 64)
        assert agreement.holds() is holds


@pytest.mark.slow
@pytest.mark.parametrize("fast_paths", [True, False])
def test_a_published_reranker_gives_cross_encoders_scores(fast_paths):
    query, long = "How many people live in Berlin?", "Berlin is well known for its museums. " * 90
    passages = ["Berlin has 3,520,031 inhabitants.", "Très bien, café 🙂 [SEP]\n", long]
    pairs = [*((query, passage) for passage in passages), (long, query), (long + query, long)]
    results = run(build(RERANKER, column="query,passage", fast_paths=fast_paths), rows(pairs))
    np.testing.assert_allclose(best(results), cross_encoder(hf_files.locate(RERANKER)).predict(pairs), atol=1e-4)


def test_a_pair_may_be_fields_of_cells(reranker):
    plain, dotted = build(reranker, column="query,passage"), build(reranker, column="hit.query,hit.passage")
    expected = best(plain.predict([plain.load(row) for row in rows(PAIRS)]))
    assert best(dotted.predict([dotted.load({"hit": row, "id": 1}) for row in rows(PAIRS)])) == expected
