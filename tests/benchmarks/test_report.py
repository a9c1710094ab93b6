import json
import shutil

import pytest

from benchmarks import headline, manual, publishing, report, tables


def timing(arm, ms, **fields):
    row = {"workload": "sac", "arm": arm, "threads": 1, "precision": "tf32"}
    return row | {"median_ms": ms, "peak_mib": 10 * ms} | fields


@pytest.fixture
def results():
    """As a GPU might give them. sac has 377,487,360 operations."""
    machine = {"gpu": "Some GPU", "torch": "2", "commit": "abc"}
    timings = [timing("fastrnn", 4, device_ms=2, route="cuda/row"), timing("plain", 3, device_ms=5)]
    timings += [timing("segment_loop", 48, device_ms=None)]
    return {"machine": machine, "jobs": {"a": "ok"}, "timings": timings}


def test_the_docs_say_what_the_kept_results_say():
    for page, text in publishing.pages().items():
        assert page.read_text("utf-8") == text, "run `python -m benchmarks.report`"


def test_a_loss_is_marked(results):
    row = tables.times(results, tables.eager(results)).splitlines()[-1]
    assert row == "| sac | tf32 | cuda/row | 4.00 | 94 | **0.75x** | 12.00x |"


def test_the_headlines_show_what_was_measured_and_what_was_not(results):
    parity = {"arm": "fastrnn_triton", "precision": "tf32"}
    errors = {"sac": 1e-3, "ant": float("nan"), "step": 2e-3}
    results["parity"] = [parity | {"workload": name, "error": e} for name, e in errors.items()]
    results["timings"][0]["error"] = 3e-4
    results["timings"] += [timing("fastrnn_triton", 6), timing("step_loop", 60, no_graph="refused")]
    rates = {"fastrnn, eager": 30, "stock": 4}
    rows = [{"workload": "sac", "arm": a, "iterations_a_second": r} for a, r in rates.items()]
    rows[0]["route"] = "cuda/tile"
    failures = [{"workload": "sac", "arm": "fastrnn", "error": "RuntimeError: no graph"}]
    training = {"machine": results["machine"], "training": rows, "failures": failures}
    text = headline.of(results, training, ["sac"])
    assert {
        "| fastrnn (cuda/row) | tf32 | 3.0e-04 | 5e-03 | sac | 1 |",
        "| fastrnn triton | tf32 | **nan** | 5e-03 | ant | 3 |",
        "| sac | fastrnn (cuda/row) | 4.00 | **0.75x** | 12.00x | 2.00 | 2.50x |",
        "| sac | fastrnn triton | 6.00 | **0.50x** | 8.00x | - | - |",
        "| sac | cuda/tile | - | 30.0 | 4.00 | - | 7.50x |",
        "- training sac (fastrnn): RuntimeError: no graph",
        "- step_loop on sac in tf32 has only a wall time: refused",
    } <= set(text.splitlines())


def test_the_files_of_several_calls_are_joined(results, tmp_path, capsys):
    later = results | {"jobs": {"b": "ok"}, "timings": [timing("torchrl", 8), timing("plain", 6)]}
    paths = [tmp_path / "first.json", tmp_path / "later.json"]
    for path, each in zip(paths, (results, later), strict=True):
        path.write_text(json.dumps(each))
    report.main(list(map(str, paths)))
    assert "| 94 | 1.50x | 12.00x | 2.00x |" in capsys.readouterr().out


def test_publishing_a_gpu_adds_a_section_and_keeps_the_cpu(results, tmp_path):
    shutil.copytree(publishing.ROOT / publishing.KEPT, tmp_path / publishing.KEPT)
    shutil.copytree(publishing.ROOT / "docs", tmp_path / "docs")
    shutil.copy(publishing.ROOT / "README.md", tmp_path)
    page = tmp_path / "docs" / "results.md"
    before, _ = page.read_text("utf-8").split("<!-- gpu -->")
    publishing.publish(results, tmp_path)
    cpu, gpu = page.read_text("utf-8").split("<!-- gpu -->")
    assert cpu == before
    assert all(text in gpu for text in ("## On a GPU", "Some GPU", "Device time", "| 2.00 |"))


def test_a_layers_speed_is_over_the_fastest_loop_and_has_both_spreads():
    timings = [timing("fastrnn", 10, iqr_ms=0.6), timing("plain", 15, iqr_ms=0)]
    timings += [timing("step_loop", 50, iqr_ms=0), timing("segment_loop", 20, iqr_ms=1.6)]
    row = manual.layers({"timings": timings}).splitlines()[-1]
    assert row.endswith("| 10.0 | 1.50±0.04 | 2.00±0.10 | 1.50 |")


def test_an_agents_speed_pairs_the_rounds_that_ran_together():
    rounds = {"fastrnn": [2, 4, 8], "stock": [1, 2, 4]}  # on a machine that speeds up
    rows = [timing(arm, 1, rounds=each, iterations_a_second=4) for arm, each in rounds.items()]
    assert "| 2.00±0.00 |" in manual.agents({"training": rows})
