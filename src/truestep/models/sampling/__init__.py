"""A causal model's answers, token by token, with keyed noise."""
