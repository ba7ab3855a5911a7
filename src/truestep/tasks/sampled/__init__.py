"""Tasks in which the model learns from answers that it samples itself."""
