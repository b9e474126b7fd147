"""Treadle against other CPU engines, side by side. Start with `python -m benchmarks.compare`."""
