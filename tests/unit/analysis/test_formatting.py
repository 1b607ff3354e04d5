"""Numbers, ranks and shapes as reports word them."""

from zeroscope.formatting import bytes_text, counted, names_text, ranks_text, shape_text


def test_ranks_are_sorted_and_joined_into_spans():
    ranks = [[3], [3, 3], [1, 0], [5, 0, 2, 1, 7, 8]]
    assert list(map(ranks_text, ranks)) == ["rank 3", "rank 3", "ranks 0-1", "ranks 0-2, 5, 7-8"]


def test_bytes_have_three_digits_and_round_up_into_the_next_unit():
    counts = [0, 999, 1000, 131_072, 999_600, 2_500_000_000, 1.2345e15]
    assert list(map(bytes_text, counts)) == ["0 B", "999 B", "1 kB", "131 kB", "1 MB", "2.5 GB", "1,234.5 TB"]


def test_shapes_are_written_as_lists():
    assert list(map(shape_text, [(), (0,), (512, 64)])) == ["[]", "[0]", "[512, 64]"]


def test_only_a_count_of_one_is_singular():
    assert [counted(count, "weight") for count in (0, 1, 1024)] == ["0 weights", "1 weight", "1,024 weights"]


def test_over_two_names_are_cut_short():
    assert [names_text(names) for names in (["a"], ["a", "b"])] == ["a", "a and b"]
    assert names_text(["a", "b", "c"], "layer") == "a and 2 more layers"
