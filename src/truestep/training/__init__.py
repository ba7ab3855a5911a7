"""The engine that takes one update, and the one loop around it."""
