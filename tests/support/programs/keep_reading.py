"""`python keep_reading.py REQUEST TOKEN` reads a job's output until the server cuts it off."""

import sys
import time
from ast import literal_eval

from torsion.protocol.streams.brokered_connection import BrokeredConnection
from torsion.state_directory import StateDirectory

request, token = literal_eval(sys.argv[1]), sys.argv[2].encode()
connection = BrokeredConnection(StateDirectory.find().client_socket, request, 100, token)
connection.await_connection()
print("connected", flush=True)
try:
    while True:
        connection.send(("read", "o", 0))
        connection.receive()
        time.sleep(0.1)
except OSError:
    print("cut off")
