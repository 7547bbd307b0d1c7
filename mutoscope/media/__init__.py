"""Images and video in, MP4 out."""
