"""The run folder: checkpoints, the metrics log, plots, the report and trackers."""
