"""Precision, loss scale, clipping, optimizers and schedules."""
