"""Find what got slower: `compare`, `ab` and `trend`."""
