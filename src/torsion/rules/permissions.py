"""Who may do what."""

from torsion.model.job import SERVER_HOST, Job
from torsion.model.settings import Server
from torsion.pbs import acl, errors
from torsion.rules.events import Caller


def caller_of(
    server: Server, user: str, uid: int, groups: tuple[str, ...], via: str, server_uid: int
) -> Caller:
    """The first of `groups` is the user's own."""
    if via == SERVER_HOST:
        host = server.name
        manager = uid in (0, server_uid) or acl.on_server(server.managers, user, host)
        operator = acl.on_server(server.operators, user, host)
        root_allowed = acl.on_server(server.acl_roots, user, host)
    else:
        host = via
        manager = acl.on_named_host(server.managers, user, host, server.name)
        operator = acl.on_named_host(server.operators, user, host, server.name)
        root_allowed = acl.on_matching_host(server.acl_roots, user, host, server.name)
    barred = ""
    if uid == 0 and server.shared and not root_allowed:
        barred = f"root's jobs are refused unless the server's acl_roots has {user}@{host}"
    return Caller(user, uid, groups[0], host, manager, manager or operator, via, barred, groups[1:])


def owns(caller: Caller, job: Job) -> bool:
    return caller.user == job.shape.user and not caller.barred


def may_see(server: Server, caller: Caller, job: Job) -> bool:
    return server.query_other_jobs or may_change(caller, job)


def may_change(caller: Caller, job: Job) -> bool:
    """And read what is private in it."""
    return caller.operator or owns(caller, job)


def require(caller: Caller, *, manager: bool) -> None:
    if caller.manager if manager else caller.operator:
        return
    cause = f"{caller.title} is not {'a manager' if manager else 'an operator'}"
    raise errors.refusal(
        errors.UNAUTHORIZED, cause, detail="MSG=error in permissions (PERM_OPorMGR)"
    )
