"""Warnings that are given once, and by one rank only."""

from itertools import count

from pystate._common.distributed import is_first_to_say
from pystate._common.lines import warn_user

_watch_numbers = count()


class Notices:
    def __init__(self) -> None:
        self.blind_spots: list[str] = []
        self._number = next(_watch_numbers)  # Ranks open their watches in the same order.

    def warn(self, topic: str, text: str) -> None:
        """Of the ranks that have something to say on a topic, only the first does."""
        if is_first_to_say(f"{self._number}/{topic}"):
            warn_user(text)

    def admit(self, blind_spot: str) -> None:
        if blind_spot not in self.blind_spots:
            self.blind_spots.append(blind_spot)
            self.warn(blind_spot, f"watch: {blind_spot}")
