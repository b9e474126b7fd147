"""An OpenAI-compatible server as a `Source`."""
