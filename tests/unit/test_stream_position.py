"""A stream's position against a model of a server's history, of Kafka, and of crashes at any moment."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from walferry.errors import GapError
from walferry.pipeline.stream.position import NOT_BEGUN, StreamPosition
from walferry.state.table_state import Position

START = 100


class Pipeline(RuleBasedStateMachine):
    """A change is (commit LSN, row LSN, count at that row LSN), and so are unique and ordered."""

    def __init__(self):
        super().__init__()
        self.history = []
        self.wal_end = self.slot = self.slot_on_disk = START
        self.checkpoint = Position(lsn=START)
        self.topic = []
        self.restart()

    @rule(rows=st.lists(st.integers(1, 3), max_size=3), age=st.integers(0, 40))
    def source_commits(self, rows, age):
        """Its rows can be older than commits before it, and several can share an LSN."""
        commit_lsn = self.wal_end + 5
        changes = [
            (commit_lsn, self.wal_end - age + index, count + 1)
            for index, sharing in enumerate(rows)
            for count in range(sharing)
        ]
        self.history.append((commit_lsn, changes))
        self.wal_end = commit_lsn + 2

    @rule()
    def source_writes_elsewhere(self):
        self.wal_end += 3

    @rule(steps=st.integers(1, 8))
    def stream(self, steps):
        for _ in range(steps):
            self.step()

    def step(self):
        if self.sending is None:
            upcoming = (each for each in self.history if each[0] >= max(self.sent, self.cursor.start_lsn))
            if (transaction := next(upcoming, None)) is None:
                self.sent = self.wal_end
                self.cursor.advance(self.sent)
                return
            commit_lsn, changes = transaction
            self.sending = (commit_lsn, list(changes), bool(changes))
            done = self.cursor.begin(commit_lsn, commit_lsn / 10)
            self.progress = done or NOT_BEGUN
            return
        commit_lsn, unsent, had_changes = self.sending
        if not unsent:
            self.sending, self.sent = None, commit_lsn + 2
            self.cursor.commit(self.sent, had_changes=had_changes)
        elif (change := unsent.pop(0))[1:] > self.progress and not self.cursor.is_replay:
            self.batch.append(change)
            self.progress = change[1:]

    @rule(back=st.integers(0, 30))
    def keepalive_from_behind(self, back):
        self.cursor.advance(self.sent - back)

    @precondition(lambda self: self.sending)
    @rule()
    def keepalive_inside_a_transaction(self):
        self.cursor.advance(self.wal_end)

    @rule(acknowledged=st.booleans())
    def commit(self, acknowledged):
        position = self.cursor.position(self.progress)
        assert position.lsn >= self.checkpoint.lsn
        self.topic += self.batch
        self.batch, self.checkpoint = [], position
        if acknowledged:
            self.cursor.store(position)
        else:
            self.restart()

    @rule()
    def confirm(self):
        self.slot = max(self.slot, self.cursor.confirmable)

    @rule()
    def server_saves_the_slot(self):
        self.slot_on_disk = self.slot

    @rule()
    def server_crashes(self):
        self.slot = self.slot_on_disk
        self.restart()

    @rule()
    def restart(self):
        self.cursor = StreamPosition(self.checkpoint, self.slot)
        self.batch, self.sending, self.sent, self.progress = [], None, self.slot, NOT_BEGUN

    def changes(self):
        return [change for _, changes in self.history for change in changes]

    @invariant()
    def the_topic_is_a_prefix_of_history(self):
        assert self.topic == self.changes()[: len(self.topic)]

    @invariant()
    def nothing_confirmable_is_missing_from_the_topic(self):
        assert self.cursor.confirmable <= self.checkpoint.lsn
        unpublished = self.changes()[len(self.topic) :]
        assert all(commit_lsn >= max(self.slot, self.cursor.confirmable) for commit_lsn, *_ in unpublished)

    def teardown(self):
        while self.sending or self.sent < self.wal_end:
            self.step()
        self.step()
        self.commit(acknowledged=True)
        assert self.topic == self.changes()
        assert self.cursor.confirmable == self.wal_end


TestPipeline = Pipeline.TestCase
TestPipeline.settings = settings(max_examples=200, stateful_step_count=40, derandomize=True, deadline=None)

PUBLISHED = Position(lsn=300, commit_lsn=200, commit_time=20.0)


def test_nothing_is_confirmed_until_the_replay_has_matched_the_checkpoint():
    cursor = StreamPosition(PUBLISHED, slot_lsn=150)
    assert (cursor.start_lsn, cursor.confirmable) == (200, 0)
    cursor.begin(200, 20.0)
    assert cursor.is_replay
    cursor.commit(210, had_changes=True)
    assert cursor.confirmable == 0
    cursor.advance(300)
    assert cursor.confirmable == 300


@pytest.mark.parametrize("other", [(200, 21.0), (205, 20.0)])
def test_another_transaction_in_place_of_the_last_published_one_is_a_gap(other):
    with pytest.raises(GapError, match="not the one that was published"):
        StreamPosition(PUBLISHED, slot_lsn=150).begin(*other)


def test_passing_the_last_published_transaction_without_seeing_it_is_a_gap():
    with pytest.raises(GapError):
        StreamPosition(PUBLISHED, slot_lsn=150).advance(201)


def test_changes_where_the_checkpoint_had_none_are_a_gap():
    cursor = StreamPosition(PUBLISHED, slot_lsn=250)
    cursor.begin(260, 26.0)
    with pytest.raises(GapError):
        cursor.commit(270, had_changes=True)


def test_other_publications_start_at_the_checkpoint():
    cursor = StreamPosition(PUBLISHED, slot_lsn=150, same_publications=False)
    assert (cursor.start_lsn, cursor.confirmable) == (300, 300)
