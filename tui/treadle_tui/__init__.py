"""The `treadle` command: a dashboard and plain terminal modes over the engine."""
