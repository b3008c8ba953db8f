"""What `imprint-tuned.json` may hold."""

import json

import pytest

from setup_tool.errors import SetupError
from setup_tool.state.shared import entries_of, line_of, name_of, read_lines, write_lines

H100 = "H100 with cuda13"
LINE = {"model": "models/m.onnx", "provider": "CUDAExecutionProvider", "options": {"use_tf32": "0"}, "size": 1}
LINE |= {"sha256": "a", "packages": {"onnxruntime-gpu": "1.32.0"}}
LINE = line_of(entries_of({"gpu": {H100: [LINE]}})[0], LINE["model"])
THREADS = {"provider": "CPUExecutionProvider", "options": {}, "holds_for": {"cores": 2, "workers": 1, "own_threads": 0}}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "imprint-tuned.json"


def refusal(file, text):
    file.write_text(text)
    with pytest.raises(SetupError) as caught:
        read_lines(file)
    return caught.value


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"options": {"gpu_external_alloc": "1234"}}, "unknown option gpu_external_alloc"),
        ({"options": {"use_tf32": "1"}}, "unknown option"),
        ({"provider": "TensorrtExecutionProvider", "options": {}}, "unknown provider"),
        ({"rewrites": ["os.system"], "copy_sha256": "b"}, "unknown rewrite"),
        ({"rewrites": ["products"], "copy_sha256": "../b"}, "could have written"),
        ({"rewrites": ["products"]}, "could have written"),
        ({**THREADS, "threads": 3}, "could have written"),
        ({**THREADS, "holds_for": None, "cuda_graphs": True}, "could have written"),
        ({"guards": {"ranges": 1}}, "could have written"),
        ({"command": "rm"}, "`gpu.H100.0.command` is not known"),
        ({"gpu": "H100"}, "is not known"),
        ({"size": "1"}, "is not valid"),
        *((change, "changed since it was measured") for change in [{"options": {}}, {"sha256": "b"}, {"checksum": ""}]),
        *(({"model": path}, "outside the project") for path in ["/m", "a/../../m", "C:\\m", "..\\m", "~/m", "a\0"]),
        ({"data_files": {"../weights": {"size": 1, "sha256": "b"}}}, "outside the project"),
    ],
)
def test_an_entry_can_name_only_what_tune_could_have(file, change, words):
    error = refusal(file, json.dumps({"gpu": {"H100": [LINE | change]}}))
    assert (error.code, words in error.message) == ("project_invalid", True), error


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"gpu": {"H100": [], "H100": []}}', "'H100' twice"),
        ("[]", "not valid"),
        ("", "not valid JSON"),
        ('{"gpu": {},}', "line 1"),
        ("[" * 100_000, "not valid JSON"),
        ('{"schema": 2, "npu": {}}', "newer imprint-setup"),
    ],
    ids=range(6),
)
def test_a_file_that_is_not_ours_says_why(file, text, words):
    assert words in refusal(file, text).message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_line_is_written_as_it_was_read_however_the_file_was_saved(file, encoding):
    with_threads = {key: value for key, value in (LINE | THREADS | {"threads": 2}).items() if key != "checksum"}
    lines = {"cpu": {"Xeon": [with_threads]}, "gpu": {H100: [LINE | {"model": "é.onnx"}]}}
    write_lines(file, lines)
    file.write_text(file.read_text(), encoding, newline="\r\n")
    on_cpu, on_gpu = entries_of(read_lines(file))
    assert [(on_cpu.machine, on_cpu.gpu), (on_gpu.machine, on_gpu.gpu)] == [("Xeon", None), (H100, "H100")]
    assert [line_of(on_cpu, on_cpu.model), line_of(on_gpu, "é.onnx")] == [*lines["cpu"]["Xeon"], *lines["gpu"][H100]]


def test_a_models_name_tells_nothing_of_the_machine(tmp_path):
    roots = [str(tmp_path / "project/.venv/site"), str(tmp_path / "project")]
    paths = ["project/.venv/site/ocr/m.onnx", "project/a/../models/m.onnx", "project/../secret/m.onnx"]
    names = [name_of(f"{tmp_path}/{path}", roots) for path in paths]
    assert names == ["ocr/m.onnx", "models/m.onnx", "m.onnx (outside the project)"]
