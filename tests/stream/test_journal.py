from concurrent.futures import ThreadPoolExecutor

from carq_cli.annotations import Frame
from carq_cli.stream.journal import open_journal


def test_threads_that_read_at_once_get_their_own_frames():
    indices = list(range(8)) * 3000
    with open_journal(None) as journal, ThreadPoolExecutor(8) as pool:
        for index in range(8):
            journal.write_frame(Frame(index, {}))
        assert [frame.index for frame in pool.map(journal.read_frame, indices)] == indices
