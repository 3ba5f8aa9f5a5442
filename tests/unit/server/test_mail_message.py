"""No text from a user can change the headers of a mail message."""

from email import message_from_bytes, policy
from email.header import decode_header, make_header

from hypothesis import given
from hypothesis import strategies as st

from torsion.pbs.escaping import one_line
from torsion.server.formats.mail_message import as_message

PIECES = ["=?utf-8?q?", "=0A", "?=", "@", "[", ".", "a", "\u00e9", "x" * 250]
TRICKY = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)
LINES = st.text(min_size=1).map(one_line) | TRICKY


@given(st.lists(TRICKY, min_size=1, max_size=3), LINES, st.text())
def test_any_text_makes_a_message_with_its_subject_and_no_other_header(recipients, subject, body):
    message = message_from_bytes(as_message(recipients, subject, body), policy=policy.compat32)
    content = ["Content-Type", "Content-Transfer-Encoding", "MIME-Version"]
    assert message.keys() == ["To", "Subject", "Precedence", *content]
    assert str(make_header(decode_header(message["Subject"]))) == " ".join(subject.split())
