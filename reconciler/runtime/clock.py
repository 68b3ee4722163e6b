"""The time that controllers go by. It is the event loop's, so that tests can run them in virtual time."""

import asyncio
import time


def now() -> float:
    """Returns the time for deadlines and delays. It means nothing outside this process."""
    return asyncio.get_running_loop().time()


def timestamp() -> float:
    """Returns the Unix time, for what is stored, shown or compared with a calendar."""
    return time.time()
