"""Value types, protocols, random keys and errors that every other package shares."""
