"""One adapter for each published `model_type`. An adapter only translates, and refuses what it does not understand."""
