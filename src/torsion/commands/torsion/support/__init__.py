"""What several of `torsion`'s subcommands share, apart from controlling the daemons."""
