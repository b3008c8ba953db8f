"""`tune` and `check`. Each is record -> measure -> choose -> save; start at `run.py`."""
