"""Changing the scheduler's policy with `torsion policy`. A change applies whole or not at all."""

from msgspec.structs import replace

from torsion.model.scheduler_records import PolicySetting, SchedulerConfig
from torsion.pbs import errors
from torsion.pbs.escaping import counted, one_line
from torsion.protocol.replies import Done
from torsion.protocol.requests import Configure
from torsion.rules import permissions
from torsion.rules.events import Caller, LogNotice
from torsion.rules.state import Cluster
from torsion.scheduler.config import maui_parser, validate
from torsion.scheduler.config.keys import split_key
from torsion.scheduler.config.parameters import ACCUMULATING, BASE_SETTING
from torsion.scheduler.config.policy import PRESETS, Policy
from torsion.scheduler.config.unknown_names import Inventory

# Anyone may check a policy. But it is parsed in one step, during which the server answers nobody.
_MAX_TRIAL_CHARACTERS = 128 * 1024

_PolicyAndReply = tuple[Policy, Done]


def configure(cluster: Cluster, caller: Caller, request: Configure) -> Done:
    """Works out the new policy, and puts it into force unless the request is only a trial."""
    if not request.trial:
        permissions.require(caller, manager=True)
    elif len(request.text) > _MAX_TRIAL_CHARACTERS and not caller.manager:
        cause = f"only a manager may check a policy of over {_MAX_TRIAL_CHARACTERS // 1024}kb"
        raise errors.refusal(errors.UNAUTHORIZED, cause)
    handlers = {"load": _load, "set": _set, "unset": _unset, "reset": _reset}
    policy, done = handlers[request.verb](cluster, caller, request)
    if not request.trial:
        cluster.scheduler.settings.set_policy(policy)
        cluster.changes.configuration = policy.configuration
        cluster.note_settings_changed()
        for result in done.results:
            cluster.effects.append(LogNotice(f"policy: {result}, at request of {caller.title}"))
    return done


def inventory(cluster: Cluster) -> Inventory:
    """Returns the queues and nodes against which the names in a policy are checked."""
    return Inventory(cluster.queues, cluster.resources.nodes.values())


def _load(cluster: Cluster, caller: Caller, request: Configure) -> _PolicyAndReply:
    """Replaces the whole policy with the one in a file such as maui.cfg."""
    source = one_line(request.source)
    current = cluster.scheduler.policy
    policy, warnings = validate.load_policy(request.text, source, inventory(cluster), current)
    settings = counted(len(policy.configuration.settings), "setting")
    verb = "would load" if request.trial else "loaded"
    return policy, Done(warnings=warnings, results=[f"{verb} {settings} from {source}"])


def _set(cluster: Cluster, caller: Caller, request: Configure) -> _PolicyAndReply:
    """Changes some settings.

    A line that a file could have with only a warning is an error here, as it is all that was asked.
    """
    parsed = maui_parser.read(request.text, "")
    if faults := parsed.errors + parsed.ignored:
        _, message = faults[0]
        raise errors.PbsError(1, one_line(message))
    if not parsed.settings and not parsed.base:
        raise errors.PbsError(1, "name a setting")
    current = cluster.scheduler.policy.configuration
    changed = {
        key: PolicySetting(setting.value, f"set by {caller.title}")
        for key, setting in parsed.settings.items()
    }
    policy = Policy(SchedulerConfig(parsed.base or current.base, current.settings | changed))

    warnings = [message for _, message in parsed.remarks]
    known_names = inventory(cluster)
    for key, setting in changed.items():
        if remark := validate.remark_on(policy, key, known_names):
            warnings.append(remark)
        # In a file, a second line for such a setting would have added to the first.
        old_value = current.settings.get(key, setting).value
        if split_key(key).attribute in ACCUMULATING and old_value not in setting.value:
            warnings.append(f"{key} was {old_value}, which this replaces")

    results = [f"{key} is {setting.value}" for key, setting in changed.items()]
    if parsed.base:
        base = dict(policy.effective())[BASE_SETTING]
        results.append(f"{BASE_SETTING} is {base.value}")
    return policy, Done(warnings=warnings, results=results)


def _unset(cluster: Cluster, caller: Caller, request: Configure) -> _PolicyAndReply:
    current = cluster.scheduler.policy.configuration
    try:
        keys = maui_parser.keys_named(request.text, current.settings)
    except ValueError as error:
        raise errors.PbsError(1, one_line(f"{request.text[:200]}: {error}")) from None
    if not keys or any(key not in current.settings for key in keys):
        raise errors.PbsError(1, f"{one_line(request.text[:200])} is not set", "see showconfig")
    kept = dict(current.settings)
    for key in keys:
        kept.pop(key, None)
    policy = Policy(replace(current, settings=kept))
    return policy, Done(results=[f"{key} is unset" for key in keys])


def _reset(cluster: Cluster, caller: Caller, request: Configure) -> _PolicyAndReply:
    """Replaces the whole policy with one of the presets."""
    if request.text not in PRESETS:
        raise errors.refusal(errors.BAD_VALUE, f"the policies are {', '.join(PRESETS)}")
    return Policy(PRESETS[request.text]), Done(results=[f"the policy is now {request.text}"])
