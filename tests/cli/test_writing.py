"""Faults while writing: each gives a clear error, keeps the earlier file, and leaves nothing else behind."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tico
from tests.zoo import ZOO
from tico.ir import ops
from tico.lowering.select.registry import RULES
from tico.support.files import together, writing

MODEL = """import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).sin()
model, example_inputs = Net(8, 64), torch.ones(8, 8)
"""
COMMANDS = {
    "model": "model.py -o out/m.circle --no-verify",
    "model and golden": "model.py -o out/m.circle --golden out/golden --input x=40x8 --no-verify",
    "npy": "run m.circle x.npy --device cpu -o out/y.npy",
    "npz": "run m.circle x.npy --device cpu -o out/y.npz",
    "safetensors": "run m.circle x.npy --device cpu -o out/y.safetensors",
    "page": "verify m.circle --golden golden --html out/page.html",
    "script": "emit m.circle -o out --force",
    "reproducer": "repro m.circle -i x.npy -o out --force --device emulator --with-weights",
}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")


@pytest.fixture
def project(tt_export):
    Path("model.py").write_text(MODEL)
    np.save("x.npy", np.ones((8, 8)))
    tt_export("model.py", "-o", "m.circle", "--golden", "golden", "--no-verify")
    os.mkdir("out")


def contents(folder):
    assert not list(Path(folder).glob(".*.part"))
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def write(path, content=b"new"):
    with writing(path) as file:
        file.write(content)


@contextmanager
def disk_with_room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_full_disk(tt_export, project, name, monkeypatch):
    if name == "reproducer":
        monkeypatch.setitem(RULES, ops.SIN, [])
    tt_export(*COMMANDS[name].split())
    sizes = {file: len(content) for file, content in contents("out").items()}
    earlier = dict.fromkeys(sizes, b"earlier")
    for file in sizes:
        Path("out", file).write_bytes(b"earlier")
    # At once, and in the last block of the largest file, where a buffer can hide it.
    for room in (10, max(size for file, size in sizes.items() if not file.endswith(".md")) - 10):
        with disk_with_room_for(room):
            error = tt_export(*COMMANDS[name].split(), status=2).stderr
        assert "Cannot write out/" in error and "Make room" in error and contents("out") == earlier


def test_a_disk_that_reports_late_replaces_none_of_a_group(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write(tmp_path / "a", b"earlier")
    with pytest.raises(tico.InputError, match="b: No space left"), together():
        write(tmp_path / "a")
        monkeypatch.setattr(os, "fsync", full)
        write(tmp_path / "b")
    assert contents(tmp_path) == {"a": b"earlier"}


HALFWAY = """
import sys, time
from tico.support import files
with files.together(), files.writing("first") as first, files.writing("second") as second:
    first.write(bytes(100_000)), second.write(bytes(100_000))
    print(flush=True)
    time.sleep(60)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_in_mid_write(tmp_path, number):
    write(tmp_path / "first", b"earlier")
    listening = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # a background job is not
    command = [sys.executable, "-c", listening + HALFWAY]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        child.stdout.readline()
        child.send_signal(number)
    for part in tmp_path.glob(".*.part") if number != signal.SIGINT else ():  # a kill runs no cleanup
        shutil.rmtree(part)
    assert child.returncode == -number and contents(tmp_path) == {"first": b"earlier"}


def test_ctrl_c_in_an_export(tt_export, project, monkeypatch):
    def interrupted(model, file, **_):
        file.write(bytes(100_000))
        raise KeyboardInterrupt

    monkeypatch.setattr("tico.jobs.exporting.export.write_model", interrupted)
    earlier = contents(".")
    assert "Interrupted" in tt_export("model.py", "-o", "m.circle", status=130).stderr
    assert contents(".") == earlier


@contextmanager
def without_privileges():
    """Root may write anywhere."""
    before = os.geteuid()
    os.seteuid(before or 65534)
    try:
        yield
    finally:
        os.seteuid(before)


@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o555, 0o666), (0o777, 0o444)])
def test_a_read_only_folder_or_file(folder_mode, file_mode):
    with tempfile.TemporaryDirectory() as folder:  # others cannot enter pytest's
        write(path := Path(folder, "m.circle"), b"earlier")
        path.chmod(file_mode)
        os.chmod(folder, folder_mode)
        with without_privileges(), pytest.raises(tico.InputError, match=r"Cannot write .*m.circle.*writable"):
            write(path)
        assert contents(folder) == {"m.circle": b"earlier"}


def test_two_writers_to_one_path_leave_the_whole_of_one(tmp_path):
    both = threading.Barrier(2)

    def export(letter):
        with writing(tmp_path / "m.circle") as file:
            for _ in range(3):
                file.write(letter * 100_000)
                both.wait(30)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(export, (b"a", b"b")))
    assert contents(tmp_path) in ({"m.circle": b"a" * 300_000}, {"m.circle": b"b" * 300_000})


@pytest.mark.parametrize(
    ("command", "source"),
    [
        ("model.py:model -o LINK", "model.py"),
        ("model.py -o LINK", "layers.py"),
        ("model.py --weights golden -o n.circle --golden LINK", "golden"),
        ("model.py --precision auto --calibration x=x.npy -o LINK", "x.npy"),
        ("run m.circle x=x.npy -o LINK", "x.npy"),
        ("run m.circle x=~/x.npy -o LINK", "x.npy"),
        ("run m.circle x.npy -o LINK", "m.circle"),
        ("verify m.circle --golden golden --html LINK", "golden"),
        ("check m.circle --html LINK", "m.circle"),
        ("emit m.circle -o out --force", "m.circle"),
    ],
)
def test_an_output_that_is_an_input_under_another_name(tt_export, project, command, source, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    Path("layers.py").touch()
    earlier, link = contents("."), "out/ttnn_model.py"
    for make in (os.symlink, os.link):
        make(os.path.abspath(source), link)
        assert "would be lost" in tt_export(*command.replace("LINK", link).split(), status=2).stderr
        os.unlink(link)
    assert contents(".") == earlier


def test_the_files_of_a_hugging_face_folder_are_inputs(tt_export):
    ZOO["gpt2"].tiny()[0].save_pretrained("hub")
    error = tt_export("hf:hub", "-o", "hub/m.circle", "--golden", "hub/model.safetensors", status=2).stderr
    assert "would be lost" in error


def test_a_model_outlives_the_file_that_it_maps(tmp_path):
    first, second, x = nn.Linear(64, 64).eval(), nn.Linear(64, 64).eval(), torch.randn(64)
    tico.convert(first, (x,)).save(path := tmp_path / "m.circle")
    mapped, earlier = tico.CircleModel.load(path), contents(tmp_path)
    tico.convert(second, (x,)).save(path)
    mapped.save(path)
    assert contents(tmp_path) == earlier
    torch.testing.assert_close(mapped(x), first(x))


@pytest.mark.parametrize(
    ("output", "complaint"),
    [
        ("missing/m.circle", "folder does not exist"),
        ("missing/", "is a folder"),
        (".", "is a folder"),
        (os.devnull, "or a device"),
        ("model.py/m.circle", "Not a directory"),
        ("loop", "symbolic links"),
        ("m" * 300, "shorter name"),
        ("", "Expected the path"),
    ],
)
def test_a_bad_output_is_refused_before_the_model_is_loaded(tt_export, output, complaint):
    Path("model.py").write_text("1 / 0")
    os.symlink("loop", "loop")
    assert complaint in tt_export("model.py", "-o", output, status=2).stderr
    assert sorted(os.listdir()) == ["loop", "model.py"]


def test_permissions_stay_and_a_link_is_written_through(tmp_path):
    target, link, plain = tmp_path / ("é" * 120), tmp_path / "link", tmp_path / "plain"
    link.symlink_to(target.name)
    write(link, b"earlier")
    plain.touch()
    assert target.stat().st_mode == plain.stat().st_mode
    target.chmod(0o640)
    write(link)
    assert link.is_symlink() and target.read_bytes() == b"new" and target.stat().st_mode & 0o777 == 0o640


@linux_only
@pytest.mark.parametrize("arguments", ["--help", "inspect m.circle"])
def test_an_output_stream_that_is_closed_or_full(project, arguments):
    def ending(redirection, **streams):
        script = f'exec "$0" -m tico_cli {arguments} {redirection}'
        run = subprocess.run(["sh", "-c", script, sys.executable], stderr=subprocess.PIPE, text=True, **streams)
        return run.returncode, run.stderr

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert ending("", stdout=pipe) == (141, "")
    assert ending(">&- 2>&-") == (0, "")
    status, error = ending(">/dev/full")
    assert (status, error) == (2, "Error: [Errno 28] No space left on device\n")
