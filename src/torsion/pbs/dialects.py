"""Other ways to ask for resources: Moab's `-W x=`, and the `-L` of TORQUE 6."""

from torsion.pbs import errors

_EXTENSIONS = (
    *("advres", "excludenodes", "feature", "gres", "hostlist", "naccesspolicy", "partition"),
    *("qos", "software"),
)
_SELECT_KEYS = {"memory": "mem", "gpus": "ngpus"}


def extension_resources(text: str) -> dict[str, str]:
    """The `-l` resources that say the same as `NAME:VALUE;NAME:VALUE`."""
    resources = {}
    for item in filter(None, (part.strip() for part in text.split(";"))):
        name, _, value = item.replace("=", ":", 1).partition(":")
        if name.upper() == "FLAGS" and value.upper().startswith("ADVRES:"):
            name, _, value = value.partition(":")
        if name.lower() not in _EXTENSIONS:
            cause = f"-W x={name} is not one of {', '.join(_EXTENSIONS).upper()}"
            raise errors.refusal(errors.UNKNOWN_ATTRIBUTE, cause)
        resources[name.lower()] = value.replace(",", "+")
    return resources


def task_resources(requests: list[str], warnings: list[str]) -> dict[str, str]:
    """`select` and `place` for the values of `-L`, such as `tasks=2:lprocs=4:memory=1gb`."""
    chunks, resources = [], {}
    for text in requests:
        fields = dict(field.partition("=")[::2] for field in text.split(":"))
        if "tasks" not in fields:
            raise errors.illegal("L", f"{text!r} does not start with tasks=COUNT")
        cores = fields.pop("lprocs", "1")
        if cores == "all":
            raise errors.illegal("L", "give lprocs a number, and place=node for whole nodes")
        chunk = [fields.pop("tasks"), f"ncpus={cores}", f"mpiprocs={cores}"]
        for key, value in fields.items():
            if key in _SELECT_KEYS:
                chunk.append(f"{_SELECT_KEYS[key]}={value}")
            elif key == "feature":
                chunk.append(value)
            elif (key, value) == ("place", "node"):
                resources["place"] = "scatter:excl"
            elif key in ("gres", "mics"):
                raise errors.illegal("L", f"{key} is not supported")
            else:
                warnings.append(f"-L: {key} has no effect; each lproc is one slot")
        chunks.append(":".join(chunk))
    return {"select": "+".join(chunks), **resources}
