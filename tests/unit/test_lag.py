from walferry.service.lag import LagClock


def test_an_idle_database_has_no_lag():
    clock = LagClock(now=0, grace=4)
    for now in range(0, 1000, 2):
        clock.sample(now, wal_end=500, confirmed=500)
    assert clock.seconds(1000) == 0


def test_the_lag_is_the_age_of_the_oldest_unconfirmed_position():
    clock = LagClock(now=0, grace=4)
    for now in range(0, 62, 2):
        clock.sample(now, wal_end=500 + now, confirmed=500)
    assert clock.seconds(60) == 58
    clock.sample(62, wal_end=560, confirmed=550)
    assert clock.seconds(62) == 10


def test_the_lag_rises_while_the_server_cannot_be_asked():
    clock = LagClock(now=0, grace=4)
    clock.sample(10, wal_end=500, confirmed=500)
    assert [clock.seconds(now) for now in (12, 14, 74)] == [0, 0, 60]


def test_an_outage_of_days_keeps_its_start():
    clock = LagClock(now=0, grace=4)
    for now in range(20_000):
        clock.sample(now, wal_end=501 + now, confirmed=500)
    assert clock.seconds(19_999) == 19_999


def test_positions_of_a_replaced_server_are_forgotten():
    clock = LagClock(now=0, grace=4)
    clock.sample(0, wal_end=9000, confirmed=8000)
    clock.sample(50, wal_end=100, confirmed=100)
    assert clock.seconds(50) == 0
