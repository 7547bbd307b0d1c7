"""One clip from one checkpoint: text, denoising and decoding."""
