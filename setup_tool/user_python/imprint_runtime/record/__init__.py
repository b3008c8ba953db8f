"""Records a program's sessions and calls for `tune`. Start at `recorder.py`."""
