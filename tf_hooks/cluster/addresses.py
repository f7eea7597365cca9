"""Whether the tasks of a cluster are listening."""

from __future__ import annotations

import socket
import time

from tf_hooks.cluster.tf_config import TFConfigError
from tf_hooks.common import log

_REMINDER_SECS = 10.0


def endpoint(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("grpc://").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise TFConfigError(f"Each address in TF_CONFIG must be 'host:port'. Received: {address!r}.")
    return host.strip("[]"), int(port)


def answers(where: tuple[str, int]) -> bool:
    try:
        socket.create_connection(where, timeout=1).close()
    except OSError:
        return False
    return True


def meet(addresses: dict[str, str], own: str, timeout_secs: float) -> None:
    """Waits until every task listens on its port, since TensorFlow would wait in silence and for ever.

    Each task holds its own port open meanwhile. One that has moved on is listening again within moments,
    as TensorFlow's server.
    """
    missing = {name: endpoint(address) for name, address in addresses.items()}
    host, port = missing.pop(own)
    local = host if host.startswith("127.") or host == "localhost" else ""
    dual = not local and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    started = reminded = time.monotonic()
    with socket.create_server((local, port), family=family, dualstack_ipv6=dual, backlog=4096):
        while True:
            missing = {name: where for name, where in missing.items() if not answers(where)}
            if not missing:
                return
            who = ", ".join(f"{name} at {addresses[name]}" for name in list(missing)[:10])
            if time.monotonic() - started > timeout_secs:
                raise not_come(who, timeout_secs)
            if time.monotonic() - reminded > min(_REMINDER_SECS, timeout_secs / 2):
                reminded = time.monotonic()
                log.info(f"Waiting for {who}.")
            time.sleep(0.1)


def not_come(who: str, timeout_secs: float) -> TimeoutError:
    return TimeoutError(f"Waited {timeout_secs:g} s for {who}. Start every task, or raise cluster_timeout_secs.")
