"""A saved model at work: what `evaluate`, `predict`, `export`, `bench` and `truestep.load` share."""
