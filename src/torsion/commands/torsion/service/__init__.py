"""Starting, stopping and probing this host's daemons, by hand or at boot."""
