"""Whisper: recordings are cut into windows of speech, which one of two engines hears, and are joined again."""
