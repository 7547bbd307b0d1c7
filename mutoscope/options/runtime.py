"""Options for how the loaded weights are stored and run."""

from pydantic import BaseModel

from mutoscope.fields import option


class RuntimeOptions(BaseModel):
    dtype: str | None = option(None, "--dtype", "float32, bfloat16 or float16.")
    offload: str = option("auto", "--offload", "auto, none, model or block.")
    fp8: bool = option(False, "--fp8", "Store the transformer's weights in fp8.")
    tiled_decode: bool = option(False, "--tiled-decode", "Always decode in tiles.")
    compile: bool = option(False, "--compile", "Use torch.compile.")
    dense_backend: str = option("auto", "--dense-backend", "auto, flash, cudnn, efficient, math or xformers.")
