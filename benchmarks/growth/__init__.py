"""How the cost of every command and REST route grows with the size of the cluster."""
