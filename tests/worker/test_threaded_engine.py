from baton.worker.threaded_engine import Watchdog


def test_the_watchdog_tells_a_hang_from_a_long_step_and_from_a_stopped_process():
    def verdicts(looks):
        watchdog = Watchdog(8)
        return [watchdog.is_hung(progress, now) for now, progress in looks]

    assert verdicts((second, 5) for second in range(11)).index(True) == 9
    assert not any(verdicts((second, second // 7) for second in range(100)))
    assert not any(verdicts((second, None) for second in range(100)))
    assert not any(verdicts([(0, 5), (1, 5), (500, 5), (501, 6)]))
