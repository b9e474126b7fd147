"""One short file for each family. docs/models.md shows how to add one."""
