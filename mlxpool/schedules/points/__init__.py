"""Schedules for points in maps."""
