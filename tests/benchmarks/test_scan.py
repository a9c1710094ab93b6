from benchmarks import scan


def test_the_arms_of_the_scan_compute_the_same_and_all_are_reported(monkeypatch):
    monkeypatch.setattr(scan, "DONE_RATE", 0.3)
    rows = {row["arm"]: row for row in scan.measure(6, 3, 4, rounds=2)}
    assert all(rows[name]["error"] < 1e-5 for name in ("scan", "loop", "where_loop", "log_space"))
    assert (rows["GRU"]["speed"], rows["MinGRU"]["over"]) == (1, "GRU")
    assert len(scan.table(list(rows.values())).splitlines()) == 2 + len(rows)
