import logging
import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from mutoscope.logs import printable, start_logging

OVERRIDES = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


@given(st.text(st.characters(categories=["Cc", "Cf", "Zl", "Zp", "Ll"])))
def test_nothing_is_left_that_steers_a_terminal(text):
    for character in set(printable(text)) - {"\n", "\t"}:
        assert unicodedata.category(character) not in ("Cc", "Zl", "Zp")
        assert unicodedata.bidirectional(character) not in OVERRIDES


def test_a_message_keeps_its_script_and_cannot_pass_for_a_record(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    start_logging(server=True)
    logging.getLogger("mutoscope").error("%s", "می\u200cرود \x1b[2J\u202egpj.exe\r\n2026 INFO forged")
    assert capsys.readouterr().err.endswith("] می\u200cرود \\x1b[2J\\u202egpj.exe\\r\n    2026 INFO forged\n")
