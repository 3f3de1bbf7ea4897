"""Everything that guesses tokens."""
