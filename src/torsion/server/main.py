"""pbs_server: it opens its store, and leads or stands by."""

import asyncio
import logging
import sys
from contextlib import closing
from typing import NoReturn

from torsion.daemon import unused_torque_files
from torsion.daemon.daemonize import DaemonContext
from torsion.pbs.errors import PbsError
from torsion.server import open_store, store_fault
from torsion.server.leader import Leader
from torsion.state_directory import StateDirectory
from torsion.store.interface import Store, StoreAway, StoreDamaged, StoreError
from torsion.store.location import PostgresLocation, require_driver

log = logging.getLogger(__name__)
# How long the committing thread may have to wait for the GIL after each statement.
_GIL_SWITCH_S = 0.0005
_LEAD_AGAIN_AFTER_S = 1.0


async def serve(surroundings: DaemonContext) -> None:
    sys.setswitchinterval(_GIL_SWITCH_S)
    home = surroundings.home
    if home.front_daemon() != "pbs_server":
        raise PbsError(1, f"{home.path} holds no server", "this host has joined a cluster")
    for notice in unused_torque_files.notices(home):
        log.warning("%s", notice)
    try:
        if location := PostgresLocation.of(home):
            await _take_turns(surroundings, location)
        with closing(open_store.open_sqlite(home)) as store:
            _make_ready(store, surroundings)
            await Leader(surroundings, store, None, list).serve()
    except StoreDamaged as error:
        raise _stop_for_good(home, error) from None
    except StoreError as error:
        raise PbsError(1, str(error)) from None


def _make_ready(store: Store, surroundings: DaemonContext) -> None:
    open_store.make_ready(store, surroundings.home)
    open_store.doubt_the_clock_if_new_here(store, surroundings.home, surroundings.log.clock)


def _stop_for_good(home: StateDirectory, error: StoreDamaged) -> PbsError:
    remedy = store_fault.way_to_mend(home)
    if isinstance(error, open_store.StoreOutdated):
        remedy = f"{error.remedy}; or {store_fault.way_to_restore(home)}"
    fault = store_fault.StoreFault(str(error), remedy)
    store_fault.write(home, fault)
    return PbsError(store_fault.EXIT_STATUS, str(fault))


async def _take_turns(surroundings: DaemonContext, location: PostgresLocation) -> NoReturn:
    require_driver()
    from torsion.server.standby import Standby
    from torsion.store.postgres import PostgresStore
    from torsion.store.postgres_connection import StoreRefused

    store_fault.clear(surroundings.home)
    with closing(Standby(surroundings, location)) as standby:
        while True:
            lease = await standby.await_the_lease()
            try:
                with closing(PostgresStore(location.url, lease)) as store:
                    _make_ready(store, surroundings)
                    standby.take_credentials(store)
                    log.info("this server leads, in epoch %d", store.epoch)
                    await Leader(surroundings, store, location, standby.servers).serve()
                log.warning("this server could not renew its lease, and stands by")
            except (StoreAway, StoreRefused) as error:
                log.warning("%s", error)
                lease.let_go()
                await asyncio.sleep(_LEAD_AGAIN_AFTER_S)
            finally:
                lease.let_go()
