"""The messages that Torsion's processes send to each other, and how they travel."""
