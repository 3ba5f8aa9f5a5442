"""Connects with each URL and its variables, given as JSON on stdin, and prints what happened."""

import json
import os
import sys
from unittest.mock import patch

from torsion.store.interface import StoreAway
from torsion.store.postgres_connection import PostgresConnection

for number, (url, variables) in enumerate(json.load(sys.stdin)):
    with patch.dict(os.environ, variables, PGUSER="torsion", PGSERVICEFILE="/tmp/services"):
        separator = "&" if "?" in url else "?"
        connection = PostgresConnection(f"{url}{separator}application_name={number}")
        try:
            [(ssl,)] = connection.rows("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
            print("encrypted" if ssl else "plain")
        except StoreAway as error:
            print(error)
