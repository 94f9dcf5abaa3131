"""The programs in examples/ run, and do what they say."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(capsys):
    def printed(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return printed


def test_sentences_find_their_like_whatever_the_padding(run):
    output = run("sentence_embeddings.py")
    assert "'markets fell sharply' is nearest to 'markets fell again on monday'" in output
    assert "vector by 0.000" in output


@pytest.mark.parametrize("name", ["box_head.py", "train_cnn.py"])
def test_a_model_learns(run, name):
    right, total = map(int, re.search(r"(\d+) of (\d+) new", run(name)).groups())
    assert right >= 0.9 * total


def test_a_position_table_fits_any_image(run):
    output = run("position_table.py")
    assert "364 x 644 pixels give (1, 1197, 64)" in output and "among 1196 patches" in output
