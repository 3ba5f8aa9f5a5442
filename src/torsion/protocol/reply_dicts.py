"""The replies that commands read, as plain dictionaries, for mypy to check.

Each class mirrors the Struct in `torsion.protocol.replies` whose name it has without `Dict`. Like
`torsion.protocol.request_dicts`, this module is imported only under `TYPE_CHECKING`.
"""

from typing import Any, Literal, NotRequired, TypedDict

from torsion.protocol.request_dicts import WaitForRunChangeDict


class ProblemDict(TypedDict):
    type: Literal["problem"]
    code: int
    text: str
    cause: str
    subject: str
    given: str
    field: NotRequired[str]


class DoneDict(TypedDict):
    type: Literal["done"]
    problems: list[ProblemDict]
    warnings: list[str]
    results: list[str]
    pending: list[WaitForRunChangeDict]
    proposals: list[dict[str, Any]]


class ObjectAttributesDict(TypedDict):
    name: str
    attributes: list[tuple[str, str]]
    settings: list[tuple[str, str, str]]


class AttributesPageDict(TypedDict):
    type: Literal["descriptions"]
    objects: list[ObjectAttributesDict]
    warnings: list[str]
    resume: str | None


class TokensDict(TypedDict):
    type: Literal["tokens"]
    addresses: list[str]
    fingerprint: bytes
    rows: list[tuple[str, ...]]
