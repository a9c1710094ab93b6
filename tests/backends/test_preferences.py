"""The routes that `fastrnn bench --save` keeps."""

import json
from pathlib import Path

import pytest
import torch

from fastrnn._kernels import cpu
from fastrnn._kernels.contract import Job, Sizes
from fastrnn._ops import choice, preferences, verify
from tests.processes import python

CPU = torch.device("cpu")
JOB = Job("gru", False, Sizes(4, 3, 2, 5, 3), CPU, torch.float32, "float32", True, True)
OTHERS = [JOB._replace(sizes=JOB.sizes._replace(rows=rows)) for rows in (4, 5)]
USUAL, SAVED = (f"cpu/{cpu.INSTRUCTION_SETS[index]}" for index in (0, -1))

pytestmark = [
    pytest.mark.usefixtures("saved_routes"),
    pytest.mark.skipif(USUAL == SAVED, reason="this processor has one route"),
    pytest.mark.filterwarnings("error"),
]


def taken(job=JOB, backend="auto"):
    return choice.choose(backend, job).candidate.name


def test_it_governs_auto_in_either_layout_and_no_named_backend():
    preferences.save(CPU, {JOB: SAVED})
    assert (taken(), taken(JOB._replace(batch_first=True, bias=False))) == (SAVED, SAVED)
    assert (taken(backend="cpu"), taken(OTHERS[0])) == (USUAL, USUAL)


def test_a_new_process_takes_it():
    preferences.save(CPU, {JOB: SAVED})
    code = """if True:
        import torch, fastrnn
        from fastrnn._ops import choice
        fastrnn.GRU(2, 5)(torch.zeros(4, 3, 2))
        print(*(chosen.candidate.name for chosen in choice._choices.values()))
        """
    assert python("-c", code).stdout.split() == [SAVED]


def test_it_is_read_once(saved_routes):
    preferences.save(CPU, {JOB: SAVED})
    taken(OTHERS[0])
    saved_routes.unlink()
    assert taken() == SAVED


def test_saving_keeps_other_shapes_versions_and_devices(monkeypatch, saved_routes):
    for name, other in (("device_name", "another card"), ("versions", "another torch")):
        with monkeypatch.context() as patch:
            patch.setattr(preferences, name, lambda device, other=other: other)
            preferences.save(CPU, {OTHERS[1]: SAVED})
    preferences.save(CPU, {JOB: SAVED})
    preferences.save(CPU, {OTHERS[0]: SAVED})
    assert [taken(job) for job in (JOB, *OTHERS)] == [SAVED, SAVED, USUAL]
    contents = json.loads(saved_routes.read_text())
    assert "another card" in contents
    assert "another torch" in contents[preferences.device_name(CPU)]


def test_another_devices_choice_is_passed_over_in_silence(monkeypatch):
    preferences.save(CPU, {JOB: SAVED})
    monkeypatch.setattr(preferences, "device_name", lambda device: "another card")
    assert taken() == USUAL


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: b"",
        lambda text: b"\xff\x00\xfe",
        lambda text: b"[1]",
        lambda text: json.dumps(dict.fromkeys(json.loads(text), "text")).encode(),
        lambda text: text.replace(f'"{SAVED}"'.encode(), b"[7]"),
        lambda text: text.replace(SAVED.encode(), b"reference"),
        lambda text: text.replace(b"torch 2.", b"torch 1."),
        lambda text: text.replace(SAVED.encode(), b"cpu/gone"),
    ],
)
def test_a_damaged_or_stale_file_gives_the_usual_route_until_the_next_save(damage, saved_routes):
    preferences.save(CPU, {JOB: SAVED, OTHERS[0]: SAVED})
    saved_routes.write_bytes(damage(saved_routes.read_bytes()))
    assert [taken(job) for job in (JOB, *OTHERS)] == [USUAL] * 3

    preferences.save(CPU, {JOB: SAVED})
    choice.forget()
    assert taken() == SAVED


def test_a_save_that_fails_leaves_the_file_as_it_was(monkeypatch, saved_routes):
    preferences.save(CPU, {JOB: SAVED})
    before, write = saved_routes.read_bytes(), Path.write_bytes

    def half(path, contents):
        write(path, contents[:9])
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(OSError, match="No space"):
        preferences.save(CPU, {OTHERS[0]: SAVED})
    assert [path.read_bytes() for path in saved_routes.parent.iterdir()] == [before]


def test_a_saved_route_is_still_checked_at_first_use(monkeypatch):
    preferences.save(CPU, {JOB: SAVED})
    monkeypatch.setattr(cpu._Route, "check_job", lambda route, job: job)
    monkeypatch.setattr(verify, "fault", lambda it: "it differs" if it.name == SAVED else None)
    with pytest.warns(UserWarning, match=f"passing over its route '{SAVED}': it differs"):
        assert taken() == USUAL
