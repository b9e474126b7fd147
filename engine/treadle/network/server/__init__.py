"""The OpenAI API over a `Source`. It needs the `serve` extra."""
