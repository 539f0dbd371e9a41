"""TCP ports that no other test process will pick, even while their server is down."""

import atexit
import random
import socket
from collections import deque

# Below the ephemeral range, so that no outgoing connection takes the port of a restarting server.
PORTS = range(15000, 32000)
MOST_CLAIMS = 256

_claims: deque[socket.socket] = deque()
_random = random.SystemRandom()


def free_port() -> int:
    """Claim a port by binding its UDP namesake: a lock across processes that ends with its holder."""
    while True:
        address = ("127.0.0.1", _random.choice(PORTS))
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(address)
            with socket.socket() as probe:
                probe.bind(address)
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        if len(_claims) > MOST_CLAIMS:
            _claims.popleft().close()
        return address[1]


@atexit.register
def _release_claims() -> None:
    for claim in _claims:
        claim.close()
