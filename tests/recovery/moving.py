"""The soak's second pipeline, and the table that moves between it and the first."""

from tests.support import moves
from tests.support.daemon import Pipeline
from tests.support.waiting import wait_until

PATIENCE_SECONDS = 120


class MovingTable:
    """Each move must be taken over at a cut. One that is not makes a later wait fail."""

    def __init__(self, name: str, first: Pipeline, second: Pipeline) -> None:
        self.name, self.second, self.moves = name, second, 0
        self._owner, self._other, self._is_offered = first, second, False
        second.publish("")
        second.configure(consumer_metadata="true", stall_seconds=first.settings["STALL_SECONDS"])

    def run_next_statement(self) -> None:
        if self._is_offered:
            moves.await_ready(self.name, self._other, timeout=PATIENCE_SECONDS)
            moves.drop(self._owner, self.name)
            self._owner, self._other, self.moves = self._other, self._owner, self.moves + 1
        else:
            self.settled_owner()
            moves.add(self._other, self.name)
        self._is_offered = not self._is_offered

    def settled_owner(self) -> Pipeline:
        """The pipeline that has the topic, once the last move has ended."""

        def has_ended() -> bool:
            taken = moves.takeovers(self._owner, self.name) + moves.takeovers(self._other, self.name)
            is_up = self._owner.daemon.status().get("tables_by_state")
            stage = moves.move_stage(self._owner, self.name)
            return taken == self.moves and bool(is_up) and "here" not in stage

        if self.moves and not self._is_offered:
            wait_until(has_ended, f"the move of {self.name} to end", PATIENCE_SECONDS)
        return self._owner

    def finish(self) -> None:
        if self._is_offered:
            self.run_next_statement()
        self.settled_owner()
