"""truestep."""
