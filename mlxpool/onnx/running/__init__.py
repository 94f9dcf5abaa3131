"""Running a graph's nodes, on inputs or on placeholders."""
