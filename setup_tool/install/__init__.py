"""The installer. One run is choose -> prove -> apply; start at `run.py`."""
