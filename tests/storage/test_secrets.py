"""Which words are secret, and their removal from messages."""

import random
import shlex

import pytest

from shardrun.storage import redact, without_secrets

SECRET = [
    "--token hunter22",
    "--hf-token hunter22",
    "--api-key=hunter22",
    "--apiKey hunter22",
    "--subscription-key hunter22",
    "-password hunter22",
    "--pass hunter22",
    "--oauth2-bearer hunter22",
    "--client-secret 'hunter22 and more'",
    "-H 'X-Api-Key: hunter22'",
    "-H apikey:hunter22",
    "-H 'Cookie: session=hunter22'",
    "'--header=PRIVATE-TOKEN: hunter22'",
    "-H 'Authorization: Bearer hunter22'",
    "-H 'Proxy-Authorization: Basic hunter22'",
    "-u ada:hunter22",
    "-uada:hunter22",
    "--user=ada@example.org:hunter22",
    "KEY=hunter22",
    "OPENAI_API_KEY=hunter22",
    "PGPASSWORD=hunter22",
    "DB_PASS=hunter22",
    """-d '{"api_key": "hunter22"}'""",
    "'https://host/a?X-Amz-Signature=hunter22&b=1'",
    "'--weights=az://box/w.pt?sv=1&sig=hunter22'",
    "postgresql://ada:hunter22@host/db",
    "sk-hunter22hunter22hunter22",
]
PLAIN = [
    "--max-tokens 5",
    "--max_new_tokens=500000",
    "--tokenizer bert-base",
    "--key-column identifier",
    "--text-key sentence",
    "--token-file /run/token",
    "--author someone",
    "--monkey business",
    "-pass 1",
    "-u 1000:1000",
    "-u script.py",
    "-u https://host/a",
    "/data/secret/in s3://bucket/why?/a",
    """'prompt=Reply as {"key": "value"}. The secret: say {text}'""",
    """'schema={"properties": {"token": {"type": "string"}}}'""",
]


@pytest.mark.parametrize("line", SECRET)
def test_a_secret_is_hidden_among_words_in_a_whole_line_and_in_a_message(line):
    words = ["program", *shlex.split(line), "{in}"]
    assert without_secrets(words) == ["***" if "hunter22" in word else word for word in words]
    assert without_secrets(["sh", "-c", f"program {line} {{in}}"]) == ["sh", "-c", "***"]
    assert without_secrets([f"--serve=vllm {line}"]) == ["***"]
    for given in (words, ["sh", "-c", f"program {line}"]):
        said = redact(f"+ program {line} a.txt\nRefused: {words}", *given)
        assert "hunter22" not in said
        assert said.startswith("+ program ")


@pytest.mark.parametrize("line", PLAIN)
def test_other_words_are_shown(line):
    words = ["program", *shlex.split(line), "{in}"]
    assert without_secrets(words) == words
    assert without_secrets(["sh", "-c", f"program {line}"])[-1] != "***"
    assert redact(line, *words) == line


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("403 for https://host/a.jpg?Expires=1&Signature=hunter22 (twice)", "403 for https://host/a.jpg (twice)"),
        ("Max retries with url: /a.jpg?se=1&sig=hunter22 (refused)", "Max retries with url: /a.jpg (refused)"),
        (r"b'Denied.\nhttps://host/a?t=hunter22'", r"b'Denied.\nhttps://host/a'"),
    ],
)  # fmt: skip
def test_the_signature_of_a_url_that_only_the_message_knows_is_removed(message, shown):
    assert redact(message) == shown


def test_no_text_takes_time_by_the_square_of_its_length():
    """These take a moment in linear time. Otherwise they take hours, and the test times out."""
    pieces = ["a", "1", "-", " ", '"', "=", ":", "::", "/", "://", "?", "&", "@", "key", "-u", "sk-", "http", "s3"]
    rng = random.Random(0)
    runs = [unit * (300_000 // len(unit)) for unit in ("ACGT", "://a:", "?", "key", "-u")]
    for run in [*runs, "".join(rng.choices(pieces, k=50_000))]:
        assert redact(f"see s3://b/?{run}").startswith("see s3://b/")
        assert without_secrets([run]) in (["***"], [run])
