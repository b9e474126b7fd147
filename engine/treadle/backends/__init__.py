"""The Program and its executors."""
