"""What surrounds a run: its prompt files, its results file and its report."""
