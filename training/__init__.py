"""Scripts that train the demo model."""
