"""From bytes to text, however it was saved."""

import codecs
import re

from mutoscope.errors import RequestError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_ADVICE = "save it as UTF-8"


def decode(data: bytes) -> str:
    """With every line ending as a newline."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None) or _guess(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"line {line} is not valid {encoding}; {_ADVICE}") from None
    text = re.sub("\r*\n|\r", "\n", text.rstrip("\x1a\0").replace("\ufeff", ""))
    text = text.replace("\xa0", " ")
    if re.search("[\0-\x08]", text):
        raise RequestError("this is not a text file or an xlsx workbook")
    return text


def _guess(data: bytes) -> str:
    even_zeros = data[0::2].count(0)
    odd_zeros = data[1::2].count(0)
    if max(even_zeros, odd_zeros) > len(data) / 8:
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    text = data.decode(errors="replace")
    if "\ufffd" not in text or data.count("\ufffd".encode()) == text.count("\ufffd"):
        return "utf-8"
    if re.search(b"[\0-\x08]", data):
        return "latin-1"  # so that it is refused as binary
    # Western text has few accents in a row. Other code pages would decode too, as nonsense.
    if re.search(b"[\x80-\xff]{4}", data):
        raise RequestError(f"its encoding is neither UTF-8, UTF-16 nor Windows-1252, or is a mix of them; {_ADVICE}")
    partly_utf8 = re.search("[^\0-\x7f\ufffd]", text) and re.search(b"\xc3[\x80-\xbf]|\xe2\x80", data)
    if partly_utf8:
        return "utf-8"  # so that the line that is not gets named
    return "cp1252"
