"""Prompts to UMT5 embeddings."""

import functools
import html
import logging
from typing import Any

import ftfy
from torch import Tensor

from mutoscope.pipeline.residency import Residency
from mutoscope.pipeline.transformer import TEXT_LENGTH

log = logging.getLogger(__name__)


class TextEncoder:
    def __init__(self, tokenizer: Any, model: Any, residency: Residency) -> None:
        self.model = model
        self._tokenizer = tokenizer
        self._residency = residency
        # The negative prompt is nearly always the same, and an offloaded encoder is 11 GB to move.
        self.embed = functools.lru_cache(32)(self._embed)

    def is_cut(self, prompt: str) -> bool:
        """Whether the prompt has tokens past those that Wan reads."""
        return self._tokenize(prompt, TEXT_LENGTH + 1).shape[1] > TEXT_LENGTH

    def _embed(self, prompt: str) -> Tensor:
        """[1, tokens, width], unpadded."""
        if self.is_cut(prompt):
            log.warning("Wan reads only the first %d tokens of a prompt; the rest is ignored.", TEXT_LENGTH)
        ids = self._tokenize(prompt, TEXT_LENGTH).to(self._residency.device)
        return self._residency.use(self.model)(ids).last_hidden_state

    def _tokenize(self, prompt: str, limit: int) -> Tensor:
        unescaped = html.unescape(html.unescape(ftfy.fix_text(prompt)))
        cleaned = " ".join(unescaped.split())
        return self._tokenizer(cleaned, max_length=limit, truncation=True, return_tensors="pt").input_ids
