"""What `doctor` finds wrong with a machine or an environment, and how `check` judges a model."""
