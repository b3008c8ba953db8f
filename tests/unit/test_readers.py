"""The lock and state readers, on files as people save them and on anything at all."""

import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from setup_tool import SetupError
from setup_tool.documents.stored import GpuState, Key, Verdict
from setup_tool.lockfile import digest, read_lock
from setup_tool.locking.targets import Target
from setup_tool.state.verdicts import News, read_verdicts

A, B, C = (f"--hash=sha256:{letter * 64}" for letter in "abc")
CLEAN = f"onnxruntime-gpu==1.32.0 {A} {B}\nnvidia-cuda-runtime==13.5 {C}\n"
LINUX = Target("linux_x86_64", "3.12", "onnxruntime-gpu").markers
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
reusing_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(folder, content):
    (folder / "gpu.lock.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_lock(folder, "gpu").select(LINUX)


def digest_of(folder, content):
    return digest(read(folder, content).pins, {})


@st.composite
def spellings(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    def line(name, version, hashes):
        name = pick(str.lower, str.upper, str.title)(name).replace("-", pick("-", "_", "."))
        marker = pick("", ' ; python_version >= "3.11" and python_version < "4.0"', ";sys_platform!='darwin'")
        hashes = [pick(each, each.upper(), each.replace("=", " ")) for each in draw(st.permutations(hashes))]
        head = f"{name}{pick('', '[cuda,cudnn]', ' [cuda]')}{pick('==', ' == ')}{version}{marker}"
        return pick(" ", "\t", " \\\n    ", " \\ \n").join([head, *hashes]) + pick("", "  # café", "\n    # via x")

    lines = [line("onnxruntime-gpu", pick("1.32.0", "1.32"), [A, B]), line("nvidia-cuda-runtime", "13.5", [C])]
    others = ["", "# für ©", "--index-url https://index.example/simple", "--only-binary :all:", "--require-hashes"]
    others += [f"colorama==0.4.6 ; sys_platform == 'win32' {A}", f"onnxruntime==1.32.0 {C}"]
    text = "\n".join(draw(st.permutations(lines + draw(st.lists(st.sampled_from(others), max_size=4)))))
    return (text + pick("", "\n")).replace("\n", pick("\n", "\r\n", "\r")).encode(pick(*ENCODINGS))


@settings(reusing_tmp_path, max_examples=60)
@given(spellings())
def test_every_spelling_of_a_lock_has_the_same_digest(tmp_path, content):
    assert digest_of(tmp_path, content) == digest_of(tmp_path, CLEAN)
    assert read(tmp_path, content).cuda_major == 13


@pytest.mark.parametrize(
    "change", [("13.5", "13.50"), (B, ""), ("cuda-runtime", "cublas"), ("13.5", "13.5; os_name == 'nt'")]
)
def test_another_pin_is_another_digest(tmp_path, change):
    assert digest_of(tmp_path, CLEAN.replace(*change)) != digest_of(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"numpy>=2 {A}", "not pinned"),
        (f"numpy==2.* {A}", "not pinned"),
        ("numpy", "not pinned"),
        ("numpy==2", "no sha256 hash"),
        (f"numpy==2 {A[:-9]}", "cut off"),
        (f"numpy==two {A}", "version"),
        (f"numpy==2; os_name = 1 {A}", "marker"),
        (f"numpy==2 {A} --config-settings=x", "--config-settings"),
        ("numpy @ https://me:secret@host.example/numpy.whl", "URL"),
        ("-e other", "`-e other` cannot be honoured"),
        ("-r other.txt", "cannot be honoured"),
        ("--no-binary :all:", "cannot be honoured"),
        (A, "backslash"),
        ("<<<<<<< HEAD", "not a requirement"),
        (f"nvidia_cuda_runtime==12.0 {A}", "pinned twice"),
    ],
)
def test_a_line_that_cannot_be_honoured_is_refused_by_name(tmp_path, line, words):
    with pytest.raises(SetupError, match=r"gpu\.lock\.txt, line 3") as error:
        read(tmp_path, CLEAN + line)
    assert words in error.value.message
    assert "secret" not in str(error.value)


@reusing_tmp_path
@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.binary(max_size=9) | st.sampled_from(CLEAN).map(str.encode))
def test_a_mangled_lock_is_refused_or_still_pinned_and_hashed(tmp_path, place, cut, junk):
    with suppress(SetupError):
        lock = read(tmp_path, CLEAN.encode()[:place] + junk + CLEAN.encode()[place + cut :])
        assert lock.runtime
        assert all(pin.hashes and all(len(each) == 64 for each in pin.hashes) for pin in lock.pins)


def test_uvs_export_is_read_as_it_is(tmp_path):
    lock = read(tmp_path, f"-e .\n{CLEAN}removed==1 ; sys_platform == 'never'\n")
    assert (len(lock.pins), "`-e .` was skipped" in lock.skipped[0]) == (2, True)


@pytest.mark.parametrize(("text", "name"), [("version = 1\n", "uv.lock"), ('lock-version = "1.0"\n', "pylock.toml")])
def test_another_tools_format_is_named_with_the_command_that_locks_from_it(tmp_path, text, name):
    with pytest.raises(SetupError, match=f"{name}.*lock --from"):
        read(tmp_path, text + "[[package]]\n")
    with pytest.raises(SetupError, match="Point --locks at a folder"):
        read_lock(tmp_path / "gpu.lock.txt", "cpu")


KEY = Key("RTX", "580.1", None, "3.12", "sha256:1")


def record(folder, verdict):
    verdicts = read_verdicts(folder)
    verdicts.file.write(GpuState.model_construct(**verdicts.changes(News([verdict], verdict))))


@reusing_tmp_path
@given(st.binary(max_size=40) | st.just(b"[" * 100_000))
def test_any_bytes_give_no_verdict_and_no_crash(tmp_path, content):
    (tmp_path / "gpu_state.json").write_bytes(content)
    assert read_verdicts(tmp_path).for_key(KEY) is None


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_no_letter_of_a_state_file_is_lost_in_any_encoding(tmp_path, encoding):
    original = '{"ort_gpu": "broken", "theme": "«dunkelgrün»"}'.encode(encoding)
    (tmp_path / "gpu_state.json").write_bytes(original)
    assert read_verdicts(tmp_path).in_force.result == "broken"
    record(tmp_path, Verdict(key=KEY, result="ok"))
    kept = [path.read_bytes() for path in tmp_path.glob("*.unreadable-*")]
    if encoding == "cp1252":
        assert kept == [original]
    else:
        assert kept == []
        assert read_verdicts(tmp_path).file.content["theme"] == "«dunkelgrün»"


def test_the_history_is_short_and_keeps_fields_that_we_dont_know(tmp_path):
    for number in range(40):
        record(tmp_path, Verdict(key=Key(driver=str(number)), result="broken"))
    path = tmp_path / "gpu_state.json"
    path.write_text(path.read_text().replace('"result"', '"later": 1, "result"'))
    record(tmp_path, Verdict(key=KEY, result="ok"))
    verdicts = json.loads(path.read_text())["verdicts"]
    assert (len(verdicts), verdicts[0]["later"]) == (32, 1)
    assert read_verdicts(tmp_path).for_key(Key(driver="39")).result == "broken"
