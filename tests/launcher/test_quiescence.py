from ddplab._launcher.client.termination import Quiescence


def seeing(*looks):
    """For each rank, what one look after another finds. The last finding stays."""
    left = [list(found) for found in looks]
    return Quiescence(lambda rank: left[rank].pop(0) if len(left[rank]) > 1 else left[rank][0])


def test_ranks_that_sleep_and_write_nothing_are_still_at_once():
    assert seeing([5], [7]).holds({0, 1})


def test_a_rank_that_is_woken_after_it_was_seen_asleep_is_not_still():
    quiescence = seeing([5, None], [None, 7])
    assert not any(quiescence.holds({0, 1}) for _ in range(9))


def test_ranks_are_not_still_while_they_send_between_our_looks():
    quiescence = seeing([1, 2, 3, 4], [7])
    assert [quiescence.holds({0, 1}) for _ in range(3)] == [False, False, True]


def test_ranks_that_wake_in_turns_and_send_nothing_are_still():
    quiescence = seeing([5, None, 5], [None, 7, None, None, 7])
    assert any(quiescence.holds({0, 1}) for _ in range(9))
