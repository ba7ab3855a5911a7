"""Parse the command line, launch processes, print results."""
