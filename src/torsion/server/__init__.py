"""pbs_server: the I/O around the rules in `torsion.rules`."""
