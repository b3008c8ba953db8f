"""Step 3: gives programs the chosen runtime, and writes the records."""
