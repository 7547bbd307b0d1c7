"""Options that say where weights are."""

from pathlib import Path

from pydantic import BaseModel

from mutoscope.fields import option


class FileOptions(BaseModel):
    lora_dir: Path | None = option(None, "--lora-dir", "A folder of LoRAs that requests may name.")
