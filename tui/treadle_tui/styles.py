"""Colour and cursor sequences for ordinary output."""

import blessed


def styles_for(descriptor: int) -> blessed.Terminal:
    """They are all empty unless the descriptor is a terminal."""
    # Given stdout or stderr themselves, blessed questions the terminal through the keyboard, which
    # swallows what was typed ahead, stops a background job, and waits for seconds if nothing answers.
    return blessed.Terminal(stream=open(descriptor, "w", closefd=False))
