"""Step 2: replays a model's calls with each setting, and judges the answers."""
