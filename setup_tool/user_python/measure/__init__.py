"""The children that run a user's model: to make calls up for it, and to measure a setting."""
