"""Notice a second encoding in text, where strict decoding would let it pass. Joining files leaves such text."""

import functools
import re

# Read as UTF-16, 8-bit text is mostly Chinese, and its line end an unassigned or lone character of an Indian script.
_8_BIT_LINE_END = re.compile(
    r"[\u0a00-\u0aff\u0d00-\u0d7f](?<!\u0a0a)"
    r"(?:(?<=[\u0a00\u0a0d])|(?<=[\u0920-\u097e\u2020-\uffff]{2}.)(?![\u0a01-\u0d7f]))"
)
_UTF16_IN_8_BIT = re.compile(r"\A\0(?!\0)|(?:[^\0]\0){3}")


def decode_unmixed(data: bytes, codec: str) -> str:
    """Decode strictly, and also raise `UnicodeDecodeError` for 8-bit lines in UTF-16, or the reverse."""
    text = data.decode(codec)
    if codec.startswith("utf-16"):
        found = _8_BIT_LINE_END.search(text)
        is_mixed = found or re.fullmatch(rb"[ -~]{2}[\r -~]\n", data[-4:])  # all that shows in big-endian order
    else:
        is_mixed = found = _UTF16_IN_8_BIT.search(text) if "\0" in text else None
    if is_mixed:
        start = len(text[: found.start() if found else -1].encode(codec))
        raise UnicodeDecodeError(codec, data, start, start + 1, "UTF-16 and 8-bit text are mixed")
    return text


def is_utf8(data: bytes, codec: str, *, damaged: bool = False) -> bool:
    """Whether bytes that were taken to be in a code page are UTF-8. If `damaged`, up to half may be invalid."""
    text = data.decode("utf-8", "replace")
    invalid = text.count("\ufffd")
    return (damaged or not invalid) and len("".join(_signs_of_utf8(codec).findall(text))) >= max(1, invalid)


@functools.cache
def _signs_of_utf8(codec: str) -> re.Pattern[str]:
    """Match the usual characters, but not those that the code page spells by chance: GBK's 女 is UTF-8's Ů."""
    signs = r"[\u0e01-\u0e5b\u2010-\u27bf\ufeff\U0001f000-\U0001faff]|(?<=[a-z])[\xdf-\xff\u0300-\u030c]"
    latin = r"[\xa0-\u017f\u01a0-\u01b0\u0218-\u021b\u1e00-\u1eff]"
    east_asian = r"[\u3000-\u30ff\u4e00-\u9fff\uac00-\ud7a3\uff01-\uffe6]"
    if codec.startswith(("cp125", "iso8859")):  # a lone character may be chance: Windows-1251's Её is UTF-8's Ÿ
        signs += rf"|(?<=[A-Za-z]){latin}|{latin}(?=[A-Za-z])|{east_asian}{{2,}}"
        signs += r"|[\u0386-\u045f\u05d0-\u05ea\u0621-\u064a\u0900-\u1dff]{2,}"
        signs += r"|[\xa0-\xff]" if b"\xc2".decode(codec, "ignore") in "ÂĀ" else ""
    elif "中".encode(codec, "ignore"):
        signs += f"|{east_asian}"
    return re.compile(signs + r"|(?<=[a-z])[\u0100-\u017f](?=[a-z])|[\u0386-\u045f\u0531-\u064a]{5}")
