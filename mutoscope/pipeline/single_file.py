"""A transformer from one file, as Self-Forcing and its descendants publish theirs."""

from typing import Any

import torch

from mutoscope.models.hub import fetch_file
from mutoscope.models.spec import Weights
from mutoscope.pipeline.components import build_transformer
from mutoscope.pipeline.stored_weights import StoredWeights


def load_single_file(weights: Weights, config: dict[str, Any], dtype: torch.dtype) -> Any:
    stored = StoredWeights(fetch_file(*weights.file), "transformer", weights.key)
    merged_lora = fetch_file(*weights.lora) if weights.lora else None
    return build_transformer(stored, config, dtype, merged_lora)
