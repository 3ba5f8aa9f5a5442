"""What pbs_server and pbs_mom share: their home, lock, log and start-up."""
