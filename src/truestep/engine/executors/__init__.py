"""The ways to run a batch's passes: eagerly, or on the fast path with its compiled blocks and CUDA graphs."""
