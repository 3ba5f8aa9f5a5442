"""How pbs_mom treats a report from a shepherd that it cannot read."""

from unittest.mock import Mock

import pytest

from torsion.node.launch.shepherd_pool import ShepherdConnection
from torsion.protocol.framing import frame
from torsion.protocol.msgpack_lite import pack
from torsion.shepherd import message_codec, messages
from torsion.shepherd.records import Ending, RunEnd

UNKNOWN_ENDING = RunEnd(Ending.FINISHED, "")._replace(ending=99)


@pytest.mark.parametrize("end", [UNKNOWN_ENDING, [], None])
def test_an_unreadable_end_closes_the_connection_with_a_warning(end, caplog):
    listener = Mock()
    connection = ShepherdConnection(listener)
    connection.transport = Mock(is_closing=lambda: False)

    connection.data_received(frame(pack(message_codec.encode(messages.EndReport(end, True)))))

    connection.transport.abort.assert_called_once()
    listener.on_shepherd_report.assert_not_called()
    assert "sent a bad message" in caplog.text
