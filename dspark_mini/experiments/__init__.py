"""The longer studies behind the recorded tables. Each one can be killed and resumed."""
