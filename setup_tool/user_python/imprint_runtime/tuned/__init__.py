"""Gives a session the setting that `tune` saved for its model. Start at `applying.py`."""
