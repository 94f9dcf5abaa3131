"""The images and arrays that people give to `mlxpool run` and to the background remover."""

import io
import threading
import zipfile
from pathlib import Path

import click
import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from mlxpool.onnx.graph.nodes import Input
from mlxpool.tools.cli.onnx_commands import inspect_command, run_command
from mlxpool.tools.onnx import running
from mlxpool.tools.onnx.array_files import read_inputs
from mlxpool.tools.onnx.images import read_image
from scripts import remove_background
from tests.onnx_import.support import make_model, node, noise, small_cnn
from tests.onnx_import.weight_cases import CASES

from .test_commands import invoke

HANG_SECONDS = 120
RAMP = np.linspace(0, 1, 24).reshape(4, 6)
GREYS = {
    "8.png": (RAMP * 255).round().astype(np.uint8),
    "16.png": (RAMP * 65535).round().astype(np.uint16),
    "16.tiff": (RAMP * 65535).round().astype(">u2"),
    "32.tiff": (RAMP * 65535).round().astype(np.int32),
    "unit.tiff": RAMP.astype(np.float32),
    "bytes.tiff": (RAMP * 255).astype(np.float32),
    "signed.tiff": (RAMP * 7 - 3).astype(np.float32),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def echo(example, *arguments, status=0):
    """What `run` gives a model that takes arrays like `example`, or its message."""
    onnx.save(make_model([node("Identity", "x")], {"x": example}), "echo.onnx")
    output = invoke(run_command, ["echo.onnx", *arguments, "-o", "OUT.NPY", "--repeat=0"], status)
    return output if status else np.load("OUT.NPY")


@pytest.mark.parametrize("name", GREYS)
def test_grey_of_any_depth_reads_alike(name):
    Image.fromarray(GREYS[name]).save(name)
    np.testing.assert_allclose(read_image(name), np.dstack([RAMP] * 3 + [RAMP * 0 + 1]), atol=3e-3)


@pytest.mark.parametrize("mode", ["P", "LA", "RGBA", "CMYK"])
def test_colour_modes_are_turned_upright(mode):
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation: a quarter turn clockwise
    name = "photo.tiff" if mode == "CMYK" else "photo.png"
    Image.fromarray(GREYS["8.png"]).convert(mode).save(name, exif=exif)
    np.testing.assert_allclose(read_image(name)[..., 1], np.rot90(RAMP, -1), atol=3e-3)


@pytest.mark.parametrize("name", ["16.png", "unit.tiff", "alpha.png"])
def test_a_cutout_keeps_the_photos_levels_and_transparency(name):
    nodes = [node("ReduceMax", "x", "a", axes=[1]), node("Exp", "a", "b"), node("Sign", "b")]
    onnx.save(make_model(nodes, {"x": noise(1, 3, 8, 8)}, opset=13), "all.onnx")
    alpha = GREYS["8.png"][::-1] if name == "alpha.png" else np.full(RAMP.shape, 255)
    Image.fromarray(GREYS.get(name, np.dstack([GREYS["8.png"], alpha]).astype(np.uint8))).save(name)
    result = CliRunner().invoke(remove_background.main, ["all.onnx", name, "cut.png", "--size=8"])
    assert result.exit_code == 0, result.output
    np.testing.assert_allclose(
        Image.open("cut.png"), np.dstack([GREYS["8.png"]] * 3 + [alpha]), atol=1
    )


def test_an_image_is_brought_to_the_inputs_form():
    Image.fromarray(GREYS["16.png"]).save("grey.png")
    np.testing.assert_allclose(echo(noise(1, 3, 4, 6), "grey.png")[0, 2], RAMP, atol=1e-4)
    assert echo(noise(1, 1, 8, 5), "x=grey.png").shape == (1, 1, 8, 5)
    as_bytes = echo(np.zeros((1, 8, 6, 3), np.uint8), "grey.png")
    assert as_bytes.shape == (1, 8, 6, 3) and as_bytes.max() > 250
    resized = echo(noise(1, 3, 4, 6), "grey.png", "--free-sizes", "--shape=1,3,7,9")
    assert resized.shape == (1, 3, 7, 9)
    assert "which is no image" in echo(noise(1, 5), "grey.png", status=1)


def test_shape_sizes_a_random_input_and_free_sizes_default_to_the_files():
    assert echo(noise(1, 3, 4, 6), "--free-sizes", "--shape=2x3x5x5").shape == (2, 3, 5, 5)
    assert echo(noise(1, 3, 4, 6), "--free-sizes").shape == (1, 3, 4, 6)


@pytest.mark.parametrize("argument", ["a.npz", "x=a.npz", "bare.npz", "x=bare.npz", "A.NPY", "b=c"])
def test_arrays_however_they_were_saved(argument):
    x = noise(1, 2, 3)
    np.savez_compressed("a.npz", x=x)
    np.savez("bare.npz", x[0])
    for name, array in (("A.NPY", np.asfortranarray(x[0])), ("b=c", x.astype(">f4"))):
        with open(name, "wb") as file:
            np.save(file, array)
    np.testing.assert_array_equal(echo(x, argument), x)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_damaged_anywhere_is_read_right_or_refused(save):
    x, archive = noise(2, 3), io.BytesIO()
    save(archive, x=x)
    for position in range(len(archive.getvalue())):
        damaged = bytearray(archive.getvalue())
        damaged[position] ^= 0x5A
        Path("x.npz").write_bytes(damaged)
        try:
            arrays = read_inputs(["x=x.npz"], [Input("x", 1, (2, 3))], {})
        except ValueError as error:
            assert "input file 'x.npz'" in str(error)
        else:
            np.testing.assert_array_equal(arrays["x"], x)


def test_other_files_get_a_message_that_names_the_cause():
    torch.save(torch.ones(1), "x.pt")
    Path("cut.png").write_bytes(b"\x89PNG\r\n")
    with zipfile.ZipFile("notes.npz", "w") as archive:
        archive.writestr("x", "text")
    x = noise(1, 3, 4, 4)
    assert "a PyTorch or pickle file" in echo(x, "x.pt", status=1)
    assert "'cut.png' is damaged" in echo(x, "cut.png", status=1)
    assert "not a .npy or .npz file of numbers" in echo(x, "notes.npz", status=1)


def test_no_text_from_a_file_reaches_the_terminal_raw():
    odd = "a\x1b[2J\nb"
    for extra in ({}, {odd: odd}):
        pool = node("MaxPool", odd, "p" + odd, name=odd, kernel_shape=[1], **extra)
        proto = make_model([pool, node("NonZero", "p" + odd, "y" + odd)], {odd: noise(1, 1, 2)})
        proto.graph.output[0].name = "y" + odd
        onnx.save(proto, "odd.onnx")
        for command in (inspect_command, run_command):
            output = CliRunner().invoke(command, ["odd.onnx"], color=True).output
            assert "\\x1b[2J\\nb" in output and "\x1b" not in output


def test_inspect_lists_what_trains():
    onnx.save(CASES["buffers"][0], "model.onnx")
    output = invoke(inspect_command, "model.onnx --parameters")
    assert "Parameters: 4 train (32 values), 3 frozen" in output
    assert "weights.blur (2, 2, 2, 1): frozen, fixed filter" in output
    assert "weights.gamma (2, 1, 1): trains" in output
    assert "Waits for the GPU: none" in output


def test_run_profiles_cuts_and_notes_a_slow_first_call(monkeypatch):
    onnx.save(small_cnn()[0], "cnn.onnx")
    noted, echo, timed = threading.Event(), click.echo, running._timed

    def noting(message, **options):
        echo(message, **options)
        if threading.current_thread() is not caller:
            noted.set()

    def lasting_until_noted(call):
        assert noted.wait(HANG_SECONDS), "no note came"
        return timed(call)

    caller = threading.current_thread()
    monkeypatch.setattr(click, "echo", noting)
    monkeypatch.setattr(running, "_timed", lasting_until_noted)
    monkeypatch.setattr(running, "_SECONDS_BETWEEN_NOTES", 0.01)
    options = "--shape 1,3,64,64 --no-compile --cut pooled --check --profile"
    output = invoke(run_command, f"cnn.onnx {options}")
    assert "Still in the first call" in output and "matches onnxruntime" in output
    rows = [line.split()[:2] for line in output.splitlines()]
    assert ["Conv", "1"] in rows and ["Gemm", "1"] not in rows
