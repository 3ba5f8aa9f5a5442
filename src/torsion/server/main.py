"""pbs_server: it opens its store, and leads or stands by."""

import asyncio
import logging
import os
import sys
import time
from contextlib import closing
from typing import NoReturn

from torsion.daemon import relics
from torsion.daemon.process import Surroundings
from torsion.home import Home, host_name
from torsion.pbs.errors import PbsError
from torsion.server.engine import found_cluster
from torsion.server.leader import Leader
from torsion.store.interface import Store, StoreAway, StoreError
from torsion.store.location import Location, require_driver
from torsion.store.sqlite import SqliteStore

log = logging.getLogger(__name__)
# How long the committing thread may have to wait for the GIL after each statement.
_GIL_SWITCH_S = 0.0005
_LEAD_AGAIN_AFTER_S = 1.0


async def serve(surroundings: Surroundings) -> None:
    sys.setswitchinterval(_GIL_SWITCH_S)
    home = surroundings.home
    if home.front_daemon() != "pbs_server":
        raise PbsError(1, f"{home.path} holds no server", "this host has joined a cluster")
    for notice in relics.notices(home):
        log.warning("%s", notice)
    try:
        if location := Location.of(home):
            await _take_turns(surroundings, location)
        with closing(SqliteStore(home.store)) as store:
            _found_if_empty(store, home)
            await Leader(surroundings, store, None, list).serve()
    except StoreError as error:
        raise PbsError(1, str(error)) from None


async def _take_turns(surroundings: Surroundings, location: Location) -> NoReturn:
    require_driver()
    from torsion.server.standby import Standby
    from torsion.store.postgres import PostgresStore
    from torsion.store.postgres_link import StoreStrained

    with closing(Standby(surroundings, location)) as standby:
        while True:
            lease = await standby.await_the_lease()
            try:
                with closing(PostgresStore(location.url, lease)) as store:
                    _found_if_empty(store, surroundings.home)
                    standby.take_credentials(store)
                    log.info("this server leads, in epoch %d", store.epoch)
                    await Leader(surroundings, store, location, standby.servers).serve()
                log.warning("this server could not renew its lease, and stands by")
            except (StoreAway, StoreStrained) as error:
                log.warning("%s", error)
                lease.let_go()
                await asyncio.sleep(_LEAD_AGAIN_AFTER_S)
            finally:
                lease.let_go()


def _found_if_empty(store: Store, home: Home) -> None:
    if not store.is_empty():
        return
    incarnation, authority = os.urandom(6).hex(), None
    if home.roles():
        from torsion.wire.certificates import new_authority

        authority = new_authority(incarnation)
    found_cluster(store, host_name(), incarnation, authority, time.time())
