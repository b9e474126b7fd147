"""Jobs from HTTP clients, and sources elsewhere: an OpenAI-compatible server, or Ray replicas."""
