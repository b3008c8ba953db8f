"""What `doctor` makes of a machine."""

import pytest

from setup_tool.commands import doctor
from setup_tool.host.driver import Driver
from setup_tool.smoke import causes
from setup_tool.smoke.run import SmokeResult
from setup_tool.state.current_runtime import current

from ..kit.desk import Desk, driver


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch):
    monkeypatch.setattr(doctor, "in_container", lambda: False)
    monkeypatch.setattr(doctor, "seems_to_have_a_gpu", lambda: False)
    monkeypatch.setattr(causes, "libcuda_off_the_path", lambda python: None)
    monkeypatch.setattr(causes, "unloadable", lambda python, names: [])


def first_finding(folder, build, answer):
    snapshot = Desk(folder).add(build, "1.32.0").snapshot()
    finding = doctor.findings_before_the_test(snapshot, current(snapshot), answer, None, None)[0]
    assert finding.message and finding.fix
    return finding.code, finding.severity


@pytest.mark.parametrize(
    ("answer", "code", "with_the_cpu_build"),
    [
        (Driver("absent"), "no_driver", "info"),
        (Driver("failing", trouble="mismatch"), "driver_mismatch", "error"),
        (Driver("failing", trouble="permission"), "driver_unavailable", "error"),
        (Driver("failing", trouble="hidden"), "gpu_hidden", "warning"),
        (Driver("failing", trouble="no_mig_instance"), "no_mig_instance", "warning"),
        (driver("12.8"), "driver_too_old", "warning"),
        (driver("12.8", "6.1"), "gpu_too_old", "warning"),
    ],
)
def test_an_unusable_gpu_is_an_error_with_the_gpu_build(tmp_path, answer, code, with_the_cpu_build):
    assert first_finding(tmp_path / "gpu", "onnxruntime-gpu", answer) == (code, "error")
    assert first_finding(tmp_path / "cpu", "onnxruntime", answer) == (code, with_the_cpu_build)


def test_a_container_is_blamed_only_where_there_seems_to_be_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "in_container", lambda: True)
    assert first_finding(tmp_path / "without", "onnxruntime", Driver("absent"))[0] == "no_driver"
    monkeypatch.setattr(doctor, "seems_to_have_a_gpu", lambda: True)
    assert first_finding(tmp_path / "with", "onnxruntime", Driver("absent"))[0] == "container_without_gpu"


def test_the_variable_that_lets_a_forked_child_exit_is_named_until_it_is_set(tmp_path, monkeypatch):
    snapshot = Desk(tmp_path).add("onnxruntime", "1.32.0").snapshot()
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    [note] = doctor.notes_on(snapshot, current(snapshot), driver(), SmokeResult())
    assert (note.code, note.severity) == ("telemetry_hang", "info")
    assert "ORT_DISABLE_TELEMETRY=1" in note.fix
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    assert doctor.notes_on(snapshot, current(snapshot), driver(), SmokeResult()) == []
