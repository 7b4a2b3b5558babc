"""Tells this machine's loopback addresses from others, and finds the address at which another machine reaches it."""

import ipaddress
import socket
import sys
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


def is_on_loopback(url: str) -> bool:
    """True if a connection to this URL goes over loopback. One to 0.0.0.0, which servers print, does too."""
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def own_address_towards(url: str) -> str:
    """Return this machine's IPv4 address on the route to the URL's host. Raises OSError if there is no such route."""
    if is_on_loopback(url):
        return LOOPBACK
    parts = urlsplit(url)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((parts.hostname, parts.port or 80))  # for UDP this only chooses a route, and sends nothing
        return str(probe.getsockname()[0])
