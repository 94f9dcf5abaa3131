"""Schedules for resizes and their gradients. See metal/schedules/resizing/."""
