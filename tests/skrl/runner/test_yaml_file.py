"""Files as editors save them, and the page that describes them."""

import re

import pytest
import yaml

from fastrnn.skrl import PPO_RNN, Runner
from tests.processes import ROOT
from tests.skrl.environments import corridors
from tests.skrl.lab import EXAMPLES, example, lab

TEXT = "# Größe\n" + (EXAMPLES / "ant.yaml").read_text()
PAGE = (ROOT / "docs" / "yaml.md").read_text()


def load(folder, data):
    (folder / "task.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return Runner.load_cfg_from_yaml(folder / "task.yaml")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_another_encoding_gives_the_same_configuration(encoding, newline, tmp_path):
    assert load(tmp_path, TEXT.replace("\n", newline).encode(encoding)) == yaml.safe_load(TEXT)


def test_a_number_with_leading_zeros_is_decimal(tmp_path):
    found = load(tmp_path, "a: [0100, -010, 0_10, 0x10, 1:30]")
    assert found == {"a": [100, -10, 10, 16, "1:30"]}


def nested_aliases(first, each):
    lines = (f"x-{i + 1}: &a{i + 1} {each % ', '.join([f'*a{i}'] * 9)}\n" for i in range(9))
    return f"x-0: &a0 {first}\n{''.join(lines)}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nested_aliases("[1]", "[%s]"), "at most 250,000 characters"),
        (nested_aliases("{a: 1}", "{<<: [%s]}"), "at most 250,000 characters"),
        ("#" * 250_001, "at most 250,000 bytes"),
        ("a: " + "[" * 40 + "]" * 40, "at most 32 levels"),
        ("a: " + "[" * 900 + "]" * 900, "at most 32 levels"),
        ("a: &a {b: *a}", "at most 32 levels"),
    ],
    ids=range(6),
)
def test_a_file_past_the_limits_is_refused(text, message, tmp_path):
    with pytest.raises(ValueError, match=rf"task\.yaml: expected {message}"):
        load(tmp_path, text)


@pytest.mark.parametrize("text", [nested_aliases("[1]", "[%s]"), "x-a: &a [*a]"], ids=range(2))
def test_the_limits_hold_for_what_another_loader_has_read(text):
    with pytest.raises(ValueError, match="the configuration: expected at most"):
        Runner(lab(), example("ant", 1) | yaml.safe_load(text))


def test_a_date_stays_text(tmp_path):
    assert load(tmp_path, "directory: 2024-13-01") == {"directory": "2024-13-01"}


def test_a_merged_key_may_be_overridden(tmp_path):
    assert load(tmp_path, "a: &a {x: 1, y: 2}\nb: {<<: *a, x: 3}")["b"] == {"x": 3, "y": 2}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "found an empty file"),
        ("# seed: 1", "found an empty file"),
        ("- seed: 1", "found a list"),
        ("seed: 1\nagent:\n\tclass: PPO", "line 3, column 1: found a tab: use spaces"),
        ("seed: 1\nlayers: [4, 4\nagent: {}", r"line 3, .*from line 2"),
        ("agent:\n  rollouts: 4\n  rollouts: 8", "line 3, .*'rollouts' is also on line 2"),
        ("# a\nseed:\xa01\nagent: {}", "line 2 has a no-break space"),
        ("agent: *missing", "line 1, .*'missing'"),
        ("seed: 1\n---\nseed: 2", "line 2, .*another document"),
        ("seed: !!python/name:os.getcwd", "line 1, .*python/name"),
        (TEXT.encode("cp1252"), "save the file as UTF-8"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named_with_its_line(data, message, tmp_path):
    with pytest.raises(ValueError, match=rf"task\.yaml.*{message}"):
        load(tmp_path, data)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"task\.yaml"):
        Runner.load_cfg_from_yaml(tmp_path / "task.yaml")


@pytest.mark.parametrize("cfg", [None, {}])
def test_what_other_loaders_make_of_an_empty_file(cfg):
    with pytest.raises(ValueError, match="its file may be empty"):
        Runner(lab(), cfg)


def blocks(language):
    found = re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)
    assert found
    return found


def test_the_page_quotes_its_configurations():
    files = "".join(path.read_text() for path in EXAMPLES.iterdir())
    assert [block for block in blocks("yaml") if block not in files] == []


def test_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ant.yaml").write_text(yaml.safe_dump(example("ant", 2)))
    names = {"env": corridors()}
    exec("\n".join(blocks("python")), names)
    assert isinstance(names["runner"].agent, PPO_RNN)
    assert len(names["runner"].agent.memory) == 2 * 3
