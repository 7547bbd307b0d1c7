"""Video longer than one clip: chained on last frames, or rolled out block by block."""
