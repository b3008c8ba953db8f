"""Real parts for the tests, and stand-ins for the hardware."""
