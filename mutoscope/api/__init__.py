"""The HTTP interface. It never imports torch."""
