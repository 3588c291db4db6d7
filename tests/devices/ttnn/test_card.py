"""The first minute on a card: which one is taken, and what happens when it is busy."""

import ctypes
import importlib
import os
import platform
import sys
import types
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner

import tico
from tests.devices.models import Mlp, X, converted
from tests.devices.ttnn import cards
from tico.devices.backend import Options
from tico.devices.ttnn.chips import card_wait, driver, sfpi
from tico.devices.ttnn.chips.card import open_card
from tico.devices.ttnn.chips.chip import ttnn_directory
from tico.errors import DeviceError, InputError
from tico.jobs import doctor
from tico_cli import main

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="as ttnn's wheels")


@pytest.fixture(scope="module")
def mlp():
    return converted(Mlp())


@pytest.fixture
def ttnn(tmp_path, monkeypatch):
    cards.lay_out(tmp_path, monkeypatch)
    return importlib.import_module("ttnn")


@pytest.mark.ttnn
def test_the_holder_is_read_from_the_lock_that_ttnn_s_own_driver_takes():
    umd, mutex = ctypes.CDLL(str(ttnn_directory("ttnn") / "build/lib/libtt-umd.so")), ctypes.create_string_buffer(256)
    card = driver.Card(0, 0, f"test{os.getpid()}")
    name = f"CHIP_IN_USE_{card.node}_PCIe".encode()
    umd["_ZN2tt3umd11RobustMutexC1ESt17basic_string_viewIcSt11char_traitsIcEE"](mutex, ctypes.c_size_t(len(name)), name)
    holders = []
    try:
        for method in ("10initialize", "4lock", "6unlock"):
            umd[f"_ZN2tt3umd11RobustMutex{method}Ev"](mutex)
            holders.append(card.holder())
    finally:
        cards.lock_of(card.node).unlink()
    assert holders == [None, os.getpid(), None]


def test_a_busy_card_times_out_before_ttnn_is_asked(ttnn, mlp):
    with cards.held(node=1) as holder:
        with pytest.raises(DeviceError, match=rf"card 0 is in use by process {holder.pid} \(.*someone else.*id=1"):
            tico.load(mlp, "ttnn", timeout=0.1)
        assert ttnn.opened == []
        open_card(Options(device_id=1)).close()
    assert ttnn.opened == [("1", 0)]


def test_a_wait_is_announced_and_ends_when_the_holder_is_killed(ttnn, monkeypatch, capsys):
    monkeypatch.setattr(card_wait, "_SECONDS_TO_NOTICE", 0)
    with cards.held(node=0) as holder:
        monkeypatch.setattr(card_wait, "time", types.SimpleNamespace(monotonic=float, sleep=lambda _: holder.kill()))
        open_card(Options()).close()
    assert capsys.readouterr().err.count(f"waiting, since card 2 is in use by process {holder.pid}") == 1
    assert ttnn.opened == [(None, 0)]


def test_the_timeout_covers_a_wait_inside_ttnn(ttnn, monkeypatch):
    monkeypatch.setenv("OPENING_SECONDS", "600")
    with pytest.raises(DeviceError, match=r"Opening timed out.*another container.*someone else's"):
        open_card(Options(timeout=0.1))
    monkeypatch.delenv("OPENING_SECONDS")
    open_card(Options(timeout=60)).close()
    assert ttnn.opened == [(None, 0)]


def test_a_wait_inside_ttnn_is_announced(ttnn, monkeypatch, capfd):
    monkeypatch.setattr(card_wait, "_USUAL_OPENING_SECONDS", 0)
    opening, seen = ttnn.open_device, []

    def open_once_announced(**options):
        while not seen or "still opening" not in seen[-1]:
            assert len(seen) < 3000
            ctypes.PyDLL(None).usleep(20_000)
            seen.append(capfd.readouterr().err)
        return opening(**options)

    monkeypatch.setattr(ttnn, "open_device", open_once_announced)
    open_card(Options()).close()
    assert "may hold the card" in seen[-1]


@pytest.mark.parametrize(("visible", "device_id", "named"), [(None, 2, "2"), ("2,1", 0, "1"), ("0,0000:c1", 1, "2")])
def test_the_chosen_card_is_the_only_one_that_ttnn_sees(ttnn, monkeypatch, visible, device_id, named):
    if visible:
        monkeypatch.setenv("TT_VISIBLE_DEVICES", visible)
    open_card(Options(device_id=device_id)).close()
    open_card(Options()).close()
    assert ttnn.opened == [(named, 0)] * 2
    assert os.environ.get("TT_VISIBLE_DEVICES") == visible
    with pytest.raises(DeviceError, match="chooses its cards only once"):
        open_card(Options(device_id=int(not device_id)))


def test_a_card_that_is_not_there_is_refused(ttnn, mlp):
    with pytest.raises(DeviceError, match="this machine has 3 card"):
        tico.load(mlp, "ttnn", device_id=3)


@pytest.mark.parametrize("device", ["cpu", "litert", "emulator", "mock", "simulator"])
def test_device_id_is_refused_where_there_is_no_card(mlp, device):
    with pytest.raises(InputError, match=f"the {device} device has none"):
        tico.load(mlp, device, device_id=0)


@pytest.mark.parametrize("device_id", [-1, True, "n150", 1.0])
def test_device_id_is_a_number(mlp, device_id):
    with pytest.raises(InputError, match="number of a card"):
        tico.load(mlp, "ttnn", device_id=device_id)


@pytest.mark.parametrize("command", ["run m.circle x.npy", "repro m.circle -i x.npy"])
def test_commands_pass_the_device_id_on(mlp, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    mlp.save("m.circle")
    np.save("x.npy", X.numpy())
    result = CliRunner().invoke(main, [*command.split(), "--device", "emulator", "--device-id", "1"])
    assert result.exit_code == 2 and "device_id chooses a card" in result.output


@pytest.fixture
def n300(ttnn):
    ttnn.get_num_devices.return_value = 2
    ttnn.open_mesh_device.return_value.shape = (1, 2)
    return ttnn


def test_a_real_mesh_keeps_its_dispatch_cores_and_has_a_fabric_only_for_tensor_parallel(n300):
    tensor = Options(mesh=(1, 2), parallel="tensor")
    with closing(open_card(Options(mesh=(1, 2)))), pytest.raises(DeviceError, match="without the fabric"):
        open_card(tensor)
    n300.set_fabric_config.assert_not_called()
    with closing(open_card(tensor)), closing(open_card(Options(mesh=(1, 2)))):
        n300.set_fabric_config.assert_called_once_with(n300.FabricConfig.FABRIC_1D)
    n300.set_fabric_config.assert_called_with(n300.FabricConfig.DISABLED)
    assert [call.kwargs["dispatch_core_config"] for call in n300.open_mesh_device.call_args_list] == [None, None]


def test_a_card_takes_another_mesh_once_it_is_closed(n300):
    with closing(open_card(Options())), pytest.raises(DeviceError, match="Close its sessions first"):
        open_card(Options(mesh=(1, 2)))
    with closing(open_card(Options(mesh=(1, 2)))) as device:
        assert device.handle is n300.open_mesh_device.return_value


def test_one_chip_never_gets_the_fabric(n300):
    n300.get_num_devices.return_value = 1
    with pytest.raises(DeviceError, match="needs 2 chips, and ttnn sees 1"):
        open_card(Options(mesh=(1, 2), parallel="tensor"))
    n300.set_fabric_config.assert_not_called()


def test_repro_lowers_for_the_card_s_own_architecture(ttnn, mlp, tmp_path, monkeypatch):
    monkeypatch.setenv("TT_METAL_SIMULATOR", "any")  # the child that asks does not have our stand-in for the driver
    monkeypatch.chdir(tmp_path)
    mlp.save("m.circle")
    np.save("x.npy", X.numpy())
    asked = []
    monkeypatch.setattr("tico.jobs.repro.scan", lambda setup, *_: asked.append(setup.args[2].arch) or [])
    assert CliRunner().invoke(main, "repro m.circle -i x.npy --device ttnn").exit_code == 0
    assert asked == ["blackhole"] and ttnn.opened == []


def test_doctor_leaves_a_busy_card_alone(ttnn, monkeypatch):
    monkeypatch.setattr(doctor, "_addition", lambda device: ("yes", "it works"))
    with cards.held(node=1) as holder:
        works, why = doctor._try("ttnn", device_id=0)
        assert works == "busy" and f"process {holder.pid}" in why and "someone else's" in why and ttnn.opened == []
        assert doctor._try("ttnn", None) == ("yes", "it works (card 1)") and ttnn.opened == [("1", 0)]
        assert "card 0 is in use by process" in doctor._cards_line() and "card 2 is free" in doctor._cards_line()


def test_doctor_says_what_real_kernels_still_need(ttnn, tmp_path, monkeypatch):
    for variable in ("TT_EXPORT_TTSIM", "TT_EXPORT_SFPI"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "libttsim_bh.so").touch()
    has, lacks = doctor._simulator_line().splitlines()
    assert has.endswith("has libttsim_bh.so.") and "libttsim_wh.so" in lacks and "tenstorrent/ttsim/releases" in lacks

    (wanted := tmp_path / "python/ttnn/tt_metal/sfpi-version").parent.mkdir()
    wanted.write_text("sfpi_version='7.89.0'")
    assert "Get SFPI 7.89.0 from https://github.com/tenstorrent/sfpi/releases" in doctor._sfpi_line()
    (compiler := tmp_path / sfpi.COMPILER).parent.mkdir(parents=True)
    compiler.write_text("#!/bin/sh\necho 'g++ (tenstorrent/sfpi:7.1.0[4])'")
    compiler.chmod(0o700)
    assert f"7.1.0 in {tmp_path}, but ttnn asks for 7.89.0" in doctor._sfpi_line()

    monkeypatch.setattr(sfpi, "cache_folder", lambda: tmp_path)
    (tmp_path / "kernels/key").mkdir(parents=True)
    (tmp_path / "kernels/key/kernel.elf").write_bytes(bytes(3000))
    (tmp_path / "kernels/key/root").symlink_to(tmp_path / "python")
    assert f"{tmp_path}/kernels\n  3.0 kB" in doctor._kernels_line()
