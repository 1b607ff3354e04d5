from zeroscope.launch.supervisor.output import HOLD_SECONDS, Output


def fed(*pieces, ranks=2):
    output = Output(ranks)
    for rank, text in pieces:
        output.feed(rank, False, text if isinstance(text, bytes) else text.encode(), 0.0)
    return output


def pairs(lines):
    return [(line.ranks, line.text) for line in lines]


def test_a_line_that_all_ranks_print_appears_once():
    output = fed((0, "a\nmine\nb\n"), (1, "a\nyours\nb\n"))
    assert pairs(output.lines()) == [((0, 1), "a"), ((0,), "mine"), ((1,), "yours"), ((0, 1), "b")]


def test_a_line_that_one_rank_repeats_is_not_folded_into_itself():
    assert pairs(fed((0, "a\na\n"), (1, "a\n")).lines()) == [((0, 1), "a"), ((0,), "a")]


def test_lines_in_opposite_orders_keep_each_ranks_order():
    lines = fed((0, "a\nb\n"), (1, "b\na\n")).lines()
    assert [line.text for line in lines if 0 in line.ranks] == ["a", "b"]
    assert [line.text for line in lines if 1 in line.ranks] == ["b", "a"]


def test_a_line_waits_for_the_other_ranks_but_not_for_ever():
    output = fed((0, "a\n"))
    assert output.release(HOLD_SECONDS / 2) == []
    assert pairs(output.release(HOLD_SECONDS)) == [((0,), "a")]
    output.feed(1, False, b"a\n", 5.0)
    assert pairs(output.release(5.0)) == [((1,), "a")]
    assert pairs(output.lines()) == [((0, 1), "a")]


def test_a_progress_bar_stays_one_line():
    output = fed((0, "\r 10%|#  | 1/10 [00:01<00:09]\r 50%|## | 5/10 [00:02<00:02]"))
    assert pairs(output.unfinished()) == [((0,), " 50%|## | 5/10 [00:02<00:02]")]
    output.feed(0, False, b"\r100%|###| 10/10 [00:04<00:00, 2.5it/s]\n", 0.0)
    output.feed(1, False, b"\r100%|###| 10/10 [00:04<00:00, 2.4it/s]\n", 0.0)
    assert pairs(output.lines()) == [((0, 1), "100%|###| 10/10 [00:04<00:00, 2.5it/s]")]
    assert output.unfinished() == []


def test_a_message_that_lands_behind_a_bar_is_a_line_of_its_own():
    text = "\r 20%|# | 1/5 [00:00<00:01, {}it/s]saved [1]\n\r100%|##| 5/5 [00:01<00:00, 4it/s, x=[1]] \n"
    lines = fed((0, text.format(3.5)), (1, text.format(3.6))).lines()
    assert pairs(lines) == [((0, 1), "saved [1]"), ((0, 1), "100%|##| 5/5 [00:01<00:00, 4it/s, x=[1]] ")]


def test_chatter_is_marked_and_folded_despite_its_time_stamps():
    line = "[2026-01-01 10:00:00,{}] [INFO] [logging.py:12:log_dist] DeepSpeed info\n"
    error = "[2026-01-01 10:00:00,3] [ERROR] [engine.py:1:step] it broke\n"
    lines = fed((0, line.format(1)), (1, line.format(2)), (0, error)).lines()
    assert [(line.ranks, line.chatter) for line in lines] == [((0, 1), True), ((0,), False)]


def test_escapes_are_removed_and_split_characters_survive():
    data = "\x1b[31mé\x1b[0m\x1b]0;title\x07 <b>\r\n".encode()
    assert pairs(fed((0, data[:6]), (0, data[6:]), (0, b"\xff\n")).lines()) == [((0,), "é <b>"), ((0,), "\ufffd")]


def test_an_unfinished_line_is_kept_at_the_end():
    output = fed((0, "no newline"))
    output.flush(0.0)
    assert pairs(output.lines()) == [((0,), "no newline")]


def test_a_flood_is_all_shown_and_its_middle_is_left_out_of_the_trace():
    output = fed((0, "".join(f"{number}\n" for number in range(30_000))), ranks=1)
    assert len(output.release(0.0)) == 30_000
    lines = output.lines()
    assert (lines[0].text, lines[-1].text, len(lines)) == ("0", "29999", 10_001)
    assert lines[2000].text == "... 20,000 lines are left out ..."


def test_chatter_in_every_step_pushes_none_of_the_programs_lines_out():
    steps = "".join(f"loss {step}\n" + "[Gloo] Rank 0 is connected\n" * 4 for step in range(5_000))
    lines = fed((0, steps), ranks=1).lines()
    assert [line.text for line in lines if not line.chatter] == [f"loss {step}" for step in range(5_000)]
    assert [line.text for line in lines if line.chatter][500] == "... 19,000 lines of chatter are left out ..."
