import pytest
import torch


@pytest.mark.parametrize("words", [510, 511, 512, 600])
@torch.no_grad()
def test_a_prompt_is_cut_only_if_its_last_word_is_lost(demo, words):
    text = demo._parts.text
    one, other = ("red " * (words - 1) + last for last in ("ball", "square"))
    assert text.is_cut(one) == torch.equal(text.embed(one), text.embed(other)) == (words > 511)
