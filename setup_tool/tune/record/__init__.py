"""Step 1: gets each model's calls, from a run of the program or by making them up."""
