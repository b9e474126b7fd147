"""Prompt files, in whatever form people have them: bytes -> a format's records -> a layout's requests."""
