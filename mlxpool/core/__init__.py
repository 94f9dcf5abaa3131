"""The values that describe a call: windows, ops, jobs and launches. Nothing here needs a GPU."""
