"""What the parts of an attempt share once it has the lead."""

import threading
from dataclasses import dataclass

from walferry.kafka.checkpoint import Checkpoint
from walferry.metrics import Metrics
from walferry.pipeline.servers import Servers
from walferry.pipeline.state.batch import Batch
from walferry.pipeline.state.ledger import Ledger
from walferry.pipeline.state.tables import Tables


@dataclass(frozen=True)
class Leader:
    """Only the pipeline's own thread changes any of it."""

    servers: Servers
    checkpoint: Checkpoint
    ledger: Ledger
    tables: Tables
    batch: Batch
    metrics: Metrics
    stop: threading.Event
