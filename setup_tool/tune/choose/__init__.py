"""Step 3: picks each model's setting from the measurements."""
