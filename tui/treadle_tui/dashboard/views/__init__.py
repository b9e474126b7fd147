"""What the panel under the table can show. Each module is imported when its view is first opened."""
