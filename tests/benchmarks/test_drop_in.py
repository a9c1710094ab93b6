from benchmarks import drop_in
from tests.processes import ROOT


def test_prints_the_rows_that_the_docs_give(monkeypatch, capsys):
    monkeypatch.setattr(drop_in, "TURNS", 1)
    ratio = drop_in.ratio

    def small(workload, *rest, **options):
        return ratio(workload._replace(rows=2, steps=16), *rest, **options)

    monkeypatch.setattr(drop_in, "ratio", small)
    drop_in.main()
    tables = capsys.readouterr().out.split("\n\n")
    rows = [row for table in tables for row in table.splitlines()[2:]]
    page = (ROOT / "docs" / "backends.md").read_text()
    assert len(rows) == len(drop_in.CASES) + len(drop_in.RNN_SHAPES)
    for row in rows:
        name, figure = row.split(" | ")[:2]
        assert f"\n{name} | " in page
        assert float(figure) > 0
