"""The records that all other packages work with, such as jobs, runs, nodes and queues. No I/O.

Most are msgspec Structs that are stored or sent. One that is `array_like` is encoded by position,
so a new field goes last and has a default. Any other is encoded by field name, so a renamed field
keeps its encoded name with `field(name=...)`.
"""
