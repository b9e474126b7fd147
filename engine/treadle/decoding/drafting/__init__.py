"""Speculation. A guess is kept only if it equals what is sampled, so nothing here changes a token."""
