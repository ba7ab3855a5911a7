"""From records to tokenised examples, their division into sets, and the order in which they train."""
