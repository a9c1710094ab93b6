from benchmarks import drop_in
from tests.processes import ROOT


def test_prints_the_rows_that_the_docs_give(monkeypatch, capsys):
    monkeypatch.setattr(drop_in, "TURNS", 1)
    monkeypatch.setattr(drop_in, "ROWS", 2)
    drop_in.main()
    rows = capsys.readouterr().out.splitlines()[2:]
    page = (ROOT / "docs" / "backends.md").read_text()
    assert len(rows) == len(drop_in.CASES)
    for row in rows:
        name, figure = row.split(" | ")[:2]
        assert f"\n{name} | " in page
        assert float(figure) > 0
