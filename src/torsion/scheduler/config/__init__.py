"""The scheduler's settings: reading maui.cfg, checking values and filling in defaults."""
