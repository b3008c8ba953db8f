"""Step 2: unpacks each candidate out of sight and tests it, until one works."""
