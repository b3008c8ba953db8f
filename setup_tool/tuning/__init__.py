"""How `tune` finds a program's best settings: it records one run, and replays each model."""
