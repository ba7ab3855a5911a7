"""truestep's step under transformers' own Trainer. `truestep.hf` has the public names."""
