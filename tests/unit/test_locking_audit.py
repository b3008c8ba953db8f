"""What `audit` finds without an index, how `lock` reports that, and how it writes."""

import itertools
from pathlib import Path

import pytest

from setup_tool import shipped
from setup_tool.commands.audit import as_lock_reports_them, audit_locks
from setup_tool.commands.lock import write_all
from setup_tool.host import advisories
from setup_tool.lockfile import parse_lock, read_lock
from setup_tool.options import Options

from ..kit.saboteur import sabotage
from ..kit.world import snapshot

CUDA_13, CUDA_12 = "nvidia-cuda-runtime==13.5", "nvidia-cuda-runtime-cu12==12.9"


def lock(name, *lines):
    text = "\n".join(line if line.startswith("#") else f"{line} --hash=sha256:{'a' * 64}" for line in lines)
    return parse_lock(Path(f"{name}.lock.txt"), name, text)


def findings_of(*locks):
    return audit_locks(locks, Options(offline=True), lambda event: None).findings


def codes(findings):
    return [(finding.code, finding.severity) for finding in findings if finding.severity != "info"]


def test_two_cudas_are_a_fault_only_on_one_target():
    assert codes(findings_of(lock("gpu", "onnxruntime-gpu==1.32.0", CUDA_12))) == [("cuda_major_mismatch", "error")]
    on_windows, elsewhere = " ; os_name == 'nt'", " ; os_name != 'nt'"
    lines = [f"onnxruntime-gpu==1.32.0{elsewhere}", CUDA_13 + elsewhere, f"onnxruntime-gpu==1.26.0{on_windows}"]
    assert codes(findings_of(lock("gpu", "# accept: average-pool", *lines, CUDA_12 + on_windows))) == [
        ("defect_wrong_results", "warning")
    ]


def test_a_marker_on_the_runtime_is_a_warning_unless_an_application_has_it():
    lines = ["onnxruntime-gpu==1.32.0 ; platform_machine != 'aarch64'", CUDA_13]
    findings = findings_of(lock("gpu", *lines))
    assert codes(findings) == [("platform_excluded", "warning")]
    assert "linux_aarch64" in findings[0].message
    assert codes(findings_of(lock("gpu", "# from: app.txt", *lines))) == []


def test_lock_warns_of_the_runtimes_defects_and_sums_up_the_fallbacks():
    locks = [
        lock("gpu", "# from: app.txt", "onnxruntime-gpu==1.24.4", CUDA_12),
        lock("cuda12", "# from: app.txt", "# accept: average-pool", "onnxruntime-gpu==1.26.0", CUDA_12),
    ]
    findings = findings_of(*locks)
    assert codes(findings) == [("defect_wrong_results", "error"), ("defect_wrong_results", "warning")]
    own, summary = [each for each in as_lock_reports_them(findings, locks, "LINE") if each.severity != "info"]
    assert (own.severity, "1.24.4" in own.message, "LINE" in own.fix) == ("warning", True, True)
    assert summary.message == "imprint-setup's own fallback locks have known defects."


def test_a_librarys_defect_stays_an_error_in_lock():
    locks = [lock("gpu", "# from: app.txt", "onnxruntime-gpu==1.32.0", CUDA_13, "nvidia-cudnn-cu13==9.23.1.3")]
    assert ("defect_wrong_results", "error") in codes(as_lock_reports_them(findings_of(*locks), locks, ""))


def test_ctrl_c_at_any_step_of_writing_leaves_the_locks_as_they_were(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    (tmp_path / "changed").write_text("old")
    (tmp_path / "removed").write_text("old")
    contents = {tmp_path / "changed": b"new", tmp_path / "removed": None, tmp_path / "folder/added": b"new"}
    before = snapshot(tmp_path)
    for step in itertools.count(1):
        try:
            with sabotage(step, interrupt):
                write_all(contents)
            break
        except KeyboardInterrupt:
            assert snapshot(tmp_path) == before, f"at step {step}"
    assert step > len(contents)
    assert sorted(snapshot(tmp_path)) == ["changed", "folder", "folder/added"]


@pytest.mark.parametrize(
    ("name", "version", "capabilities", "codes"),
    [
        ("nvidia-cudnn-cu12", "9.10.2.21", ["6.1"], ["defect_wrong_results"]),
        ("nvidia-cudnn-cu12", "9.11.0.98", ["6.1"], ["defect_unsupported"]),
        ("nvidia-cudnn-cu13", "9.18.0.77", ["12.0"], ["defect_hang"]),
        ("nvidia-cudnn-cu13", "9.21.1.3", ["12.0"], ["defect_memory", "defect_speed"]),
        ("nvidia-cudnn-cu13", "9.22.0.52", ["9.0"], ["defect_memory"]),
        ("nvidia-cudnn-cu13", "9.23.1.3", ["8.6"], ["defect_wrong_results", "not_reviewed"]),
        ("nvidia-cublas", "13.4.0.1", ["9.0"], ["defect_speed"]),
        ("onnxruntime-gpu", "1.29.0", None, []),
        ("onnxruntime", "1.27.0", None, []),
    ],
)
def test_advisories(name, version, capabilities, codes):
    assert [finding.code for finding in advisories.findings_for({name: version}, capabilities)] == codes


def test_an_advisory_names_its_gpus_and_its_fix():
    [hang] = [each for each in advisories.findings_for({"nvidia-cudnn-cu13": "9.21.0"}) if each.code == "defect_hang"]
    assert "Blackwell (10.x, 12.x)" in hang.message
    assert "9.21.1" in hang.fix


def test_the_shipped_locks_agree_on_what_they_share():
    cpu, gpu = ({pin.name: pin.version for pin in read_lock(shipped.LOCKS, build).pins} for build in ("cpu", "gpu"))
    assert cpu.pop("onnxruntime") == gpu["onnxruntime-gpu"]
    assert cpu.items() <= gpu.items()
