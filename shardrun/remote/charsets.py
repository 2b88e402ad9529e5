"""Read the charset that a server states as a browser does."""

import codecs
import re

_WIDER = {"ascii": "cp1252", "iso8859-1": "cp1252", "iso8859-9": "cp1254", "iso8859-11": "cp874", "tis-620": "cp874"}
_WIDER |= {"gb2312": "gb18030", "gbk": "gb18030", "big5": "big5hkscs", "euc_kr": "cp949", "shift_jis": "cp932"}
_WIDER |= {"euc_jp": "euc_jis_2004", "utf-16": "utf-16-le"}
# Python also has codecs such as base64, punycode and utf-7.
_OF_TEXT = re.compile(r"utf-[138]|cp\d|iso|koi|mac|gb|big|euc")


def codec_of(label: str) -> str | None:
    """Return Python's name for it, or None for a label that names no known encoding of text."""
    label = re.sub(r"^x-|(?<=8859-8)-i$", "", label.strip("' ").lower()).replace("31j", "932").replace("windows-", "cp")
    try:
        name = codecs.lookup(label).name
    except (LookupError, ValueError):
        return None
    name = _WIDER.get(name, name)
    return name if _OF_TEXT.match(name) else None
