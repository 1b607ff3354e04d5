"""A stream that is read while it is written."""

from types import SimpleNamespace

from zeroscope.trace.run import ROW
from zeroscope.trace.streams.stream import Definition, StreamWriter


def test_a_long_definition_is_written_a_row_at_a_time(tmp_path):
    """A reader trusts each row whose kind is there, and a longer copy may store the rows' bytes in any order."""
    writer, written = StreamWriter(tmp_path / "stream"), []
    window, writer.window = writer.window, SimpleNamespace(write=written.append, tell=lambda: 0)
    writer.define(Definition(remark="word " * 2_000))
    writer.window = window
    writer.close()
    assert len(written) > 500 and set(map(len, written)) == {ROW.itemsize}
