"""Whole jobs: settings in, a run folder or a result out."""
