"""Conflist files: loading them as a runtime would, and `validate`, `wrap` and `try`."""
