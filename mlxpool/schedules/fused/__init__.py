"""Schedules for work that is joined into one kernel."""
