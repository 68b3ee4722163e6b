"""How far the pipeline goes."""

from typing import Literal

# offline: contacts no cluster. preview: reads clusters. sync: writes, and gives up on outages. run: never ends.
Mode = Literal["offline", "preview", "sync", "run"]
