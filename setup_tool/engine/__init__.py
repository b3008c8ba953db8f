"""One run: survey, choose, execute, record."""
