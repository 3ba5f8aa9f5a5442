"""What processes say to each other, and how it is framed."""
