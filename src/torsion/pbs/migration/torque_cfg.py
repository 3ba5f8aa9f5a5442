"""`torque.cfg`: a keyword and its value on each line."""

from torsion.pbs.text_encoding import to_utf8

SUBMIT_FILTER = "SUBMITFILTER"


def parse_site_config(content: bytes) -> dict[str, str]:
    lines = to_utf8(content).decode(errors="surrogateescape").splitlines()
    pairs = (line.partition("#")[0].split(None, 1) for line in lines)
    return {pair[0].upper(): "".join(pair[1:]).strip() for pair in pairs if pair}
