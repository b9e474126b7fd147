"""What a debugger asks of an engine: breakpoints, and a job's candidates recomputed."""
