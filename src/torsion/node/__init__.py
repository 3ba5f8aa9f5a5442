"""pbs_mom: its pure rules, and the I/O around them."""
