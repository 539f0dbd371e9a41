"""The seconds of lag, and the history behind the page's plots."""

from walferry.service.measurements import History, LagClock


def test_an_idle_database_has_no_lag():
    clock = LagClock()
    assert {clock.lag_at(now, wal_end=500, confirmed=500) for now in range(0, 1000, 2)} == {0}


def test_the_lag_is_the_age_of_the_oldest_unconfirmed_position():
    clock = LagClock()
    lags = [clock.lag_at(now, wal_end=500 + now, confirmed=500) for now in range(0, 62, 2)]
    assert lags[-1] == 58
    assert clock.lag_at(62, wal_end=560, confirmed=550) == 10


def test_the_lag_covers_a_time_without_samples_unless_the_pipeline_went_on_meanwhile():
    for confirmed, lag in ((500, 60), (890, 0)):
        clock = LagClock()
        clock.lag_at(10, wal_end=500, confirmed=500)
        assert clock.lag_at(70, wal_end=900, confirmed=confirmed) == lag


def test_an_outage_of_days_keeps_its_start():
    clock = LagClock()
    lags = [clock.lag_at(now, wal_end=501 + now, confirmed=500) for now in range(20_000)]
    assert lags[-1] == 19_999


def test_positions_of_a_replaced_server_are_forgotten():
    clock = LagClock()
    clock.lag_at(0, wal_end=9000, confirmed=8000)
    assert clock.lag_at(50, wal_end=100, confirmed=100) == 0


def test_the_history_keeps_ten_minutes_and_a_tables_rate_follows_its_last_ten_seconds():
    history = History()
    for now in range(0, 1001, 2):
        counts = {"steady": 5 * now, "stopped": min(now, 990), "dropped": now}
        history.add(now, 0.5, 7 * now, counts if now < 1000 else {"steady": 5000, "stopped": 990, "new": 30})

    assert (history.points[0], history.points[-1]) == ((400, 0.5, 7), (1000, 0.5, 7))
    assert history.table_rates == {"steady": 5, "new": 3}
