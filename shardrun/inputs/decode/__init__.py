"""Decode a file's bytes to an image, audio or text."""

AUDIO_GLOBS = tuple(f"*.{name}" for name in ("wav", "flac", "mp3", "m4a", "aac", "ogg", "oga", "opus", "aif", "aiff"))
ARRAY_GLOBS = ("*.npy", "*.npz")
