"""Reading a postgresql:// URL so that its password can reach no label and no error."""

import re
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from fsm_agent.errors import UsageError

# With a stray @ or / in a password, libpq would take a piece of it for the host or the database, and quote it.
_SHAPE = re.compile(r"\w+://([^@/:?]*(:[^@/]*)?@)?[^@/?]*(/[^@?]*)?(\?.*)?")

# A client gives up on a silent server after 15 s, before the server gives its runs to another owner.
_DEFAULTS = {
    "fallback_application_name": "fsm-agent",
    "connect_timeout": 10,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 15_000,
}


class Address(NamedTuple):
    label: str
    parameters: dict[str, Any]

    def __repr__(self) -> str:
        return f"Address({self.label!r})"


def parse(url: str) -> Address:
    given = None
    with suppress(psycopg.Error, ValueError):  # Its message would quote the URL.
        given = conninfo_to_dict(url) if _SHAPE.fullmatch(url) and url.isprintable() else None
    if given is None or not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
        raise UsageError(
            "The store's URL is not valid. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, "
            "with any of @ / ? & % in a value percent-encoded."
        )
    return Address(_label(given), {**_DEFAULTS, **given, "client_encoding": "utf8"})


def _label(given: dict[str, Any]) -> str:
    user, host, port, name = (str(given.get(key, "")) for key in ("user", "host", "port", "dbname"))
    hosts, ports = host.split(","), port.split(",")
    servers = (
        (f"[{each}]" if ":" in each else quote(each, safe="")) + (number and f":{number}")
        for each, number in zip(hosts, ports * len(hosts), strict=False)
    )
    return f"postgresql://{user and quote(user, safe='') + '@'}{','.join(servers)}/{quote(name, safe='')}"
