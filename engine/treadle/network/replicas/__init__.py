"""Engines in Ray actors as one `Source`. It needs the `ray` extra."""
