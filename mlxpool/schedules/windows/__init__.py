"""Schedules for sliding and adaptive windows."""
