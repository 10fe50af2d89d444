"""Each module describes one kind of interface, in the release or today, and says how the two differ."""
