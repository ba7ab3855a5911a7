"""From users' files to tokenised examples, and the order in which they train."""
