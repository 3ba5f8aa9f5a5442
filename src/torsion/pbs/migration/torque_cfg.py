"""`torque.cfg`: a keyword and its value on each line."""

SUBMIT_FILTER = "SUBMITFILTER"


def parse_site_config(content: bytes) -> dict[str, str]:
    lines = content.decode("utf-8", "surrogateescape").removeprefix("\ufeff").splitlines()
    pairs = (line.partition("#")[0].split(None, 1) for line in lines)
    return {pair[0].upper(): "".join(pair[1:]).strip() for pair in pairs if pair}
