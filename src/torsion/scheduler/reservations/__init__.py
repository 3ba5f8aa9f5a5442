"""Administrative and standing reservations."""
