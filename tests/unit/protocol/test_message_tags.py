"""Tags name messages on the wire and in stored answers, so they must outlive any renaming."""

import pytest
from msgspec import Struct

from torsion.protocol import handshake, node_messages, replies, requests

TAGS = {
    node_messages: """
        amend callcourier callrun checkpoint complaint deliver delivered finding forget go hello
        order pause ping purge purged question refuse renewal report signal start stop update
        welcome
    """,
    handshake: """
        distrust enrol introduce relay
    """,
    replies: """
        connected descriptions done enrolled jobpage lines problem retry submitted tokens
        slotseconds unfiltered verdicts waited
    """,
    requests: """
        alter await backup checkpoint configure delete describe explain follow hold import
        inquire inspect listjobs listtokens makeapitoken maketoken manage move options pickup
        prioritise reach read release rerun reserve retirestandby revokeapitoken revoketoken
        runnow search send signal submit submitmany survey swap sweeping terminate trace
        capacity maparray totals unreserve wait
    """,
}


@pytest.mark.parametrize("module", TAGS, ids=lambda module: module.__name__)
def test_no_message_has_lost_its_tag(module):
    classes = [value for value in vars(module).values() if isinstance(value, type(Struct))]
    assert set(TAGS[module].split()) <= {cls.__struct_config__.tag for cls in classes}
