"""Load, run and save Hugging Face models."""
