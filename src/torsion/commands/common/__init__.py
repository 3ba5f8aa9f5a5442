"""What commands of every family share: parsing options, help, tables and failing."""
