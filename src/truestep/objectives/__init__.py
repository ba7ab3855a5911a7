"""Each task's loss and metrics, and the methods that wrap them."""
