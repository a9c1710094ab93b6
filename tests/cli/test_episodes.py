import csv

import pytest
import torch

from fastrnn._cli import tables
from fastrnn._cli.episodes import EpisodeLog, curve


def logged(path, steps, device):
    """Two environments earn 0.5 and 2 a step, and end every 50 and 70 steps."""
    log = EpisodeLog(path, 2)
    for now in range(1, steps + 1):
        step = [[0.5], [2]], [[now % 50 == 0], [now % 70 == 0]]
        log.add(2 * now, *(torch.tensor(x, device=device) for x in step))
    return log


def test_episodes_are_logged_where_they_ended_whenever_the_device_is_read(tmp_path):
    logged(tmp_path / "episodes.csv", 150, "cpu").write()
    _, *rows = csv.reader((tmp_path / "episodes.csv").read_text().splitlines())
    assert [tuple(map(float, row)) for row in rows] == [
        (100, 25, 50),
        (140, 140, 70),
        (200, 25, 50),
        (280, 140, 70),
        (300, 25, 50),
    ]


def test_most_steps_do_not_wait_for_the_device(tmp_path):
    """A meta tensor has no values to read."""
    assert not logged(tmp_path / "episodes.csv", 60, "meta").recent


def test_the_curve_averages_stretches_and_survives_a_line_cut_short(tmp_path):
    (tmp_path / "episodes.csv").write_text("transitions,return,length\n2,1,2\n4,3,4\n8,-5,4\n1")
    assert curve(tmp_path / "episodes.csv", points=2) == [(4, 2), (8, -5)]


@pytest.mark.parametrize("tail", ["", "1", "12,", "12,-1\r\n14,3,2\r\n", "1\0\0"])
def test_cutting_a_log_drops_later_rows_and_a_line_cut_short(tmp_path, tail):
    kept = b"\xef\xbb\xbftransitions,return,length\r\n8,-5,4\r\n"
    (path := tmp_path / "episodes.csv").write_bytes(kept + tail.encode())
    tables.cut_after(path, 8)
    assert path.read_bytes() == kept


@pytest.mark.parametrize("text", ["length,return,transitions\n4,1,8\n", "t;r;l\n8;1,5;4\n"])
def test_a_log_that_a_spreadsheet_has_changed_is_not_misread(tmp_path, text):
    (path := tmp_path / "episodes.csv").write_text(text)
    with pytest.raises(ValueError, match=r"episodes.csv, line [12]: expected transitions"):
        tables.returns(path)
