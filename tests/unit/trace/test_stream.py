"""A stream that is read while it is written."""

import errno
import mmap
from types import SimpleNamespace

from zeroscope.trace.run import ROW
from zeroscope.trace.streams.stream import Definition, StreamWriter, pack_row


def test_a_long_definition_is_written_a_row_at_a_time(tmp_path):
    """A reader trusts each row whose kind is there, and a longer copy may store the rows' bytes in any order."""
    writer, written = StreamWriter(tmp_path / "stream"), []
    window, writer.window = writer.window, SimpleNamespace(write=written.append, tell=lambda: 0)
    writer.define(Definition(remark="word " * 2_000))
    writer.window = window
    writer.close()
    assert len(written) > 500 and set(map(len, written)) == {ROW.itemsize}


def test_a_file_system_that_refuses_mappings_gets_the_same_bytes(tmp_path, monkeypatch):
    def write(name):
        writer = StreamWriter(tmp_path / name)
        for number in range(40_000):  # more than two windows
            writer.write(pack_row(number, 1, 2, 3, 4))
        writer.define(Definition(remark="the end"))
        writer.flush()
        writer.close()
        return (tmp_path / name).read_bytes()

    def refuse(*_, **__):
        raise OSError(errno.ENODEV, "No such device")

    mapped = write("mapped")
    monkeypatch.setattr(mmap, "mmap", refuse)
    assert write("written") == mapped and len(mapped) > 40_000 * ROW.itemsize
