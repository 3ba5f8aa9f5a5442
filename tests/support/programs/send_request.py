"""`python send_request.py REQUEST [TOKEN]` sends a raw request, and prints the reply or refusal."""

import sys
from ast import literal_eval

from torsion.client.api_session import ApiSession
from torsion.client.session import Session
from torsion.state_directory import StateDirectory

request, *token = sys.argv[1:]
if token:
    session = ApiSession(StateDirectory.find(), 0, token[0].encode())
else:
    session = Session(patience_s=0)
try:
    print(session.ask(literal_eval(request)))
except Exception as error:
    print(error)
