"""How pictures get into a model."""
