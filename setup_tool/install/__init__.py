"""The installer. One run is choose -> prove -> apply; start at `set_up.py`."""
