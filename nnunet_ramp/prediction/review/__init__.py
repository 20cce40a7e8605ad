"""Which predictions need a look, and why."""
