"""The dictionaries that mypy checks have the same fields as the Structs that the server uses."""

from collections.abc import Mapping, Sequence
from enum import Enum
from types import UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

import pytest
from msgspec import Struct, UnsetType, structs

from torsion.protocol import replies, reply_dicts, request_dicts, requests

# These go through `Session.ask_unchecked`.
UNCHECKED_TAGS = {"submit", "alter", "resubmit"}


def tag_of(typed_dict):
    (tag,) = get_args(get_type_hints(typed_dict)["type"])
    return tag


REQUEST_STRUCTS = {struct.__struct_config__.tag: struct for struct in get_args(requests.Request)}
REQUEST_DICTS = {
    tag_of(typed_dict): typed_dict
    for typed_dict in get_args(request_dicts.RequestDict | request_dicts.StreamRequestDict)
}
REPLY_DICTS = [
    value
    for value in vars(reply_dicts).values()
    if is_typeddict(value) and value.__module__ == reply_dicts.__name__
]


def wire_types(hint):
    """The kinds of value that the annotation allows on the wire, whatever their contents."""
    origin = get_origin(hint) or hint
    if origin in (Union, UnionType):
        return {kind for member in get_args(hint) for kind in wire_types(member)}
    if origin is UnsetType:
        return set()
    if origin is Literal or issubclass(origin, Enum | str):
        return {str}
    if issubclass(origin, Struct | Mapping):
        return {dict}
    if origin is not bytes and issubclass(origin, Sequence | frozenset):
        return {list}
    return {origin}


def assert_same_fields(typed_dict, struct):
    struct_hints = get_type_hints(struct)
    expected = {field.encode_name: struct_hints[field.name] for field in structs.fields(struct)}
    if tag := struct.__struct_config__.tag:
        expected["type"] = Literal[tag]
    found = get_type_hints(typed_dict)
    assert found.keys() == expected.keys()
    for name, hint in found.items():
        assert wire_types(hint) == wire_types(expected[name]), name
        if get_origin(hint) is Literal:
            assert hint == expected[name], name


def test_every_request_has_a_dictionary():
    assert REQUEST_DICTS.keys() | UNCHECKED_TAGS == REQUEST_STRUCTS.keys()


@pytest.mark.parametrize("tag", REQUEST_DICTS)
def test_a_request_has_the_fields_of_its_struct(tag):
    typed_dict, struct = REQUEST_DICTS[tag], REQUEST_STRUCTS[tag]
    assert_same_fields(typed_dict, struct)
    required = {field.encode_name for field in structs.fields(struct) if field.required}
    assert typed_dict.__required_keys__ == {"type", *required}


@pytest.mark.parametrize("typed_dict", REPLY_DICTS)
def test_a_reply_has_the_fields_of_its_struct(typed_dict):
    assert_same_fields(typed_dict, getattr(replies, typed_dict.__name__.removesuffix("Dict")))
