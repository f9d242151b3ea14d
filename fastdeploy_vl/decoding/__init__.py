"""From a reply's tokens to its text, and the grammars that limit them. Both engines use these."""
