"""Reading `torque.cfg`, which has a keyword and its value on each line."""

from torsion.pbs.text_encoding import to_utf8

SUBMIT_FILTER = "SUBMITFILTER"


def parse_site_config(content: bytes) -> dict[str, str]:
    settings = {}
    for line in to_utf8(content).decode(errors="surrogateescape").splitlines():
        if words := line.partition("#")[0].split(None, 1):
            settings[words[0].upper()] = words[1].strip() if len(words) > 1 else ""
    return settings
