"""Other ways to ask for resources, rewritten as `-l`: Moab's `-W x=`, and the `-L` of TORQUE 6."""

from torsion.pbs import errors

# Moab may follow these preferences, but a job runs just as well without them.
HINTS = ("pref", "nallocpolicy", "minwclimit", "minpreempttime", "loglevel")
# Each extension has a resource of the same name.
_EXTENSIONS = (
    "advres",
    "dmem",
    "excludenodes",
    "feature",
    "flags",
    "gres",
    "hostlist",
    "jobflags",
    "naccesspolicy",
    "nmatchpolicy",
    "nodeset",
    "partition",
    "qos",
    "signal",
    "software",
    "tpn",
    *HINTS,
)
_ANY_RESERVATION = "*"
# The value of `naccesspolicy` that each of Maui's flags stands for.
_ACCESS_BY_FLAG = {
    "dedicated": "singlejob",
    "dedicatednode": "singlejob",
    "nasinglejob": "singlejob",
    "nasingletask": "singletask",
}
_SELECT_KEY_BY_TASK_KEY = {"memory": "mem", "gpus": "ngpus"}


def extension_resources(text: str) -> dict[str, str]:
    """Returns the resources that say the same as `NAME:VALUE;NAME:VALUE`."""
    resources: dict[str, str] = {}
    for part in text.split(";"):
        item = part.strip(" \t\"'")
        if not item:
            continue
        name = item.replace("=", ":").replace(" ", ":").partition(":")[0].lower()
        value = item[len(name) :].lstrip(":= \"'")
        if name not in _EXTENSIONS:
            cause = f"-W x={name.upper()[:200]} is not one of {', '.join(_EXTENSIONS).upper()}"
            raise errors.refusal(errors.UNKNOWN_ATTRIBUTE, cause)
        if name == "advres":
            value = value or _ANY_RESERVATION
        elif name in ("gres", "software") and name in resources:
            value = f"{resources[name]}+{value}"
        if name in ("gres", "software", "hostlist", "excludenodes") and "[" not in value:
            value = value.replace(",", "+")
        resources[name] = value
    return plain_resources(resources)


def plain_resources(asked: dict[str, str], declared: tuple[str, ...] = ()) -> dict[str, str]:
    """Replaces Maui's `flags` and `dmem` with the resources that say the same.

    A name that the site has `declared` in `extra_resc` is its own, and is left alone.
    """
    resources = {}
    for name, text in asked.items():
        if name in declared:
            resources[name] = text
        elif name == "dmem":
            resources["pmem"] = f"{text}mb" if text.isdigit() else text
        elif name in ("flags", "jobflags"):
            resources.update(map(_resource_for_flag, text.split(",")))
        else:
            resources[name] = text
    return resources


def task_resources(requests: list[str], warnings: list[str]) -> dict[str, str]:
    """Returns `select` and `place` for values of `-L`, such as `tasks=2:lprocs=4:memory=1gb`."""
    chunks, placement = [], {}
    for text in requests:
        fields = dict(field.partition("=")[::2] for field in text.split(":"))
        if "tasks" not in fields:
            raise _illegal_tasks(f"{text!r} does not start with tasks=COUNT")
        cores = fields.pop("lprocs", "1")
        if cores == "all":
            raise _illegal_tasks("give lprocs a number, and place=node for whole nodes")
        chunk = [fields.pop("tasks"), f"ncpus={cores}", f"mpiprocs={cores}"]
        for key, value in fields.items():
            if key in _SELECT_KEY_BY_TASK_KEY:
                chunk.append(f"{_SELECT_KEY_BY_TASK_KEY[key]}={value}")
            elif key == "feature":
                chunk.append(value)
            elif (key, value) == ("place", "node"):
                placement["place"] = "scatter:excl"
            elif key in ("gres", "mics"):
                raise _illegal_tasks(f"{key} is not supported")
            else:
                warnings.append(f"-L: {key} has no effect; each lproc is one slot")
        chunks.append(":".join(chunk))
    return {"select": "+".join(chunks), **placement}


def _resource_for_flag(text: str) -> tuple[str, str]:
    name, _, value = text.strip().partition(":")
    name = name.lower()
    if name == "advres":
        return "advres", value or _ANY_RESERVATION
    if name not in _ACCESS_BY_FLAG or value:
        cause = (
            f"the flag {text[:200]!r} is not one of ADVRES, {', '.join(_ACCESS_BY_FLAG).upper()}"
        )
        if name == "restartable":
            cause += "; ask for that with -r y"
        raise errors.refusal(errors.UNKNOWN_ATTRIBUTE, cause)
    return "naccesspolicy", _ACCESS_BY_FLAG[name]


def _illegal_tasks(cause: str) -> errors.UsageError:
    return errors.illegal("L", cause, field="tasks")
