"""What is read from a model's graph, and the copies that are made of it, against the real CPU runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, strategies

from setup_tool.providers import MAIN
from setup_tool.tune.measure.bench import Graph
from setup_tool.user_python.graphs import child, variants
from setup_tool.user_python.imprint_runtime.tuned import identity, session_options
from setup_tool.user_python.imprint_runtime.tuned.guarded_session import GuardedSession, Guards
from setup_tool.user_python.imprint_runtime.tuned.setting import Setting

from ..kit.models import CHAOS, EMBEDDING, POSITIONS, parsed

SIGNATURE = "g (float[a, b] x, int64[n, 2] i) => (float y) "


def graph_of(model, folder):
    onnx.save(model, folder / "m.onnx")
    return Graph(**child.facts_of(str(folder / "m.onnx"), str(folder / "copy")))


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model, options)


def test_an_input_that_holds_indices_gets_a_range_and_computed_ones_are_watched(tmp_path):
    plain, computed = (graph_of(parsed(text), tmp_path) for text in (EMBEDDING, POSITIONS))
    assert (plain.ranges, plain.lookups) == ({"input_ids": [-512, 511]}, [])
    assert (computed.ranges, [each["indices"] for each in computed.lookups]) == ({}, ["doubled"])


@pytest.mark.parametrize(
    ("body", "is_watched"),
    [
        ("one = Constant <value_int = 1> () s = Shape(x) y = Gather(s, one)", False),
        ("one = Constant <value_int = 1> () y = Gather <axis = 1> (i, one)", False),
        ("one = Constant <value_int = 1> () y = Gather(x, one)", True),
        ("all = Constant <value = int64[2] {0, 511}> () some = Gather(all, i) y = Gather(table, some)", False),
        ("all = Constant <value = int64[2] {0, 512}> () some = Gather(all, i) y = Gather(table, some)", True),
        ("narrow = Cast <to = 3> (i) wide = Cast <to = 7> (narrow) y = Gather(table, wide)", True),
    ],
)
def test_only_an_index_that_no_call_can_put_out_of_range_goes_unwatched(tmp_path, body, is_watched):
    assert bool(graph_of(parsed(f"{SIGNATURE}{{ {body} }}"), tmp_path).lookups) is is_watched


def test_a_shape_that_the_exporter_declared_is_not_trusted(tmp_path):
    model = parsed(SIGNATURE + "<float[9, 9] z> { z = Relu(x) y = Gather(z, i) }")
    assert graph_of(model, tmp_path).ranges == {}


def test_in_a_branch_only_an_inputs_range_can_be_checked(tmp_path):
    text = """g (bool c, int64[n] i) => (float y) { y = If (c) <
        then_branch = t () => (float p) { p = Gather(table, i) },
        else_branch = e () => (float q) { j = Abs(i) q = Gather(table, j) }> }"""
    graph = graph_of(parsed(text), tmp_path)
    assert (graph.ranges, graph.unguarded) == ({"i": [-512, 511]}, ["Gather"])


@pytest.mark.parametrize("external", [{}, {"save_as_external_data": True, "location": "w", "size_threshold": 200_000}])
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_guarded_session_has_all_the_models_weights_and_outlives_its_files(
    tmp_path, monkeypatch, external, in_memory
):
    model = parsed("g (int64[n] i) => (float[n] y) { j = Neg(i) p = Gather(a, j) q = Gather(b, j) y = Add(p, q) }")
    for name, size in (("a", 30_001), ("b", 70_001)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(size, dtype="f"), name))
    guards = graph_of(model, tmp_path).guards_on(MAIN)
    onnx.save(model, tmp_path / "m.onnx", **external)
    monkeypatch.chdir(tmp_path)
    source = identity.Source((tmp_path / "m.onnx").read_bytes() if in_memory else "m.onnx")
    session = GuardedSession(onnxruntime, Setting("CPUExecutionProvider"), guards, source, session_options.nothing())
    for file in tmp_path.iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    [y] = session.run(onnxruntime.InferenceSession.run, None, {"i": np.array([1, -5])})
    assert y.tolist() == [100_000, 10]


def test_a_function_is_seen_through(tmp_path):
    text = """g (int64[n] i) => (float y) { y = ai.onnx.contrib.Pick(table, i) }
        <domain: "ai.onnx.contrib", opset_import: ["" : 19]>
        Pick (t, j) => (r) { r = Gather(t, j) k = Div(j, j) m = Neg(k) c = Mod(j, m) }"""
    graph = graph_of(parsed(text), tmp_path)
    assert (graph.ranges, graph.divisors, graph.unguarded) == ({"i": [-512, 511]}, ["i"], ["Mod"])


@pytest.mark.parametrize(
    ("body", "found"),
    [
        ("p = Pow(x, two) m = ReduceMean(p) v = Add(m, two) s = Sqrt(v) y = Div(x, s)", []),
        ("p = Mul(x, x) s = Sqrt(p) y = Div(x, s)", ["Div"]),
        ("n = ReduceL2(x) c = Clip(n, two) y = Div(x, c)", []),
        ("v = Add(x, two) l = Log(v) y = Sqrt(l)", ["Log", "Sqrt"]),
        ("y = Pow(x, x)", ["Pow"]),
    ],
)
def test_an_operator_is_partial_unless_its_operand_is_known_to_be_in_its_domain(tmp_path, body, found):
    model = parsed(f"{SIGNATURE}{{ two = Constant <value = float {{2}}> () {body} }}")
    assert graph_of(model, tmp_path).partial_operators == found


# Each node's operands; the node is left out of the model that stands for a GPU, which never refuses.
NODES = {
    "Gather": "y = Gather <axis = 1> (x, j)",
    "GatherElements": "y = GatherElements <axis = -2> (x, j)",
    "GatherND": "y = GatherND(x, j)",
    "ScatterND": "c = Cast <to = 1> (j) k = Constant <value_ints = [1]> () u = ReduceSum <keepdims = 0> (c, k) "
    "y = ScatterND(x, j, u)",
    "Div": "q = Div(i, j) y = Cast <to = 1> (q)",
}


@pytest.mark.parametrize("node", NODES.values(), ids=NODES)
def test_the_guards_refuse_just_what_the_cpu_refuses(tmp_path, node):
    model = parsed(f"{SIGNATURE}{{ j = Neg(i) {node} }}")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    guards, on_cpu = Guards(graph_of(model, tmp_path).guards_on(MAIN)), session_of(model.SerializeToString())
    on_gpu = session_of(
        parsed(SIGNATURE + "{ j = Neg(i) y = ReduceSum <keepdims = 0> (x) }").SerializeToString()
        + guards.added_to_the_model()
    )
    outcomes = set()

    @given(
        strategies.integers(1, 4),
        strategies.integers(2, 4),
        strategies.lists(strategies.integers(-5, 5), min_size=2, max_size=2),
    )
    def compare(rows, columns, indices):
        feeds = {"x": np.ones((rows, columns), "f"), "i": np.array([indices])}
        try:
            is_answered = bool(on_cpu.run(None, feeds))
        except Exception:
            is_answered = False
        assert guards.admit_outputs(on_gpu.run(guards.outputs, feeds)) is is_answered
        outcomes.add(is_answered)

    compare()
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormalLike <mean = 3.0, scale = 2.0> (x)", 3, 2),
        ("RandomNormal <shape = [200, 200]> ()", 0, 1),
        ("RandomUniformLike <low = 2.0, high = 4.0> (x)", 3, 3**-0.5),
        ("Bernoulli(x)", 0.2, 0.4),
    ],
)
def test_random_operators_get_the_same_numbers_in_every_call(tmp_path, node, mean, deviation):
    graph = graph_of(parsed(f"g (float[200, n] x) => (float[200, ?] y) {{ y = {node} }}"), tmp_path)
    session, feeds = session_of(graph.copy), {"x": np.full((200, 200), 0.2, "f")}
    [first], [second] = session.run(None, feeds), session.run(None, feeds)
    assert (graph.is_random, graph.is_seeded, first.shape) == (True, False, (200, 200))
    assert (first == second).all()
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.05)


@pytest.mark.parametrize("external", [{}, {"save_as_external_data": True, "location": "weights"}])
def test_each_weight_is_nudged_by_one_unit_and_the_original_stays(tmp_path, external):
    onnx.save(parsed(CHAOS, weight=0.25), tmp_path / "m.onnx", **external)
    copy = variants.nudged_copy(str(tmp_path / "m.onnx"), str(tmp_path / "copy"))["copy"]
    before, after = (
        onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]) for path in (tmp_path / "m.onnx", copy)
    )
    assert (before == np.arange(512) / 4).all()
    steps = after.view(np.int32) - before.view(np.int32)
    assert set(steps[::4]) == {0}  # whole numbers
    assert set(np.delete(steps, np.s_[::4])) == {-1, 1}


@given(size=strategies.integers(1, 3_000_000), place=strategies.floats(0, 1, exclude_max=True))
def test_every_byte_of_a_model_counts(size, place):
    model, digests = bytearray(size), identity.Digests("")
    entry = identity.identity_of(identity.Source(bytes(model)), digests)
    assert identity.matching([entry], identity.Source(bytes(model)), digests) == [entry]
    model[int(place * size)] = 1
    assert identity.matching([entry], identity.Source(bytes(model)), digests) == []


def test_every_file_of_external_data_is_found_wherever_the_model_names_it(tmp_path):
    model = parsed(EMBEDDING)
    names = [f"{number}{'w' * 200 * (number % 2)}" for number in range(40)]
    for name in names:
        tensor = model.graph.initializer.add(name=name, raw_data=bytes(2**20 // 13))
        onnx.external_data_helper.set_external_data(tensor, name)
        (tmp_path / name).write_text(name)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    found = identity.identity_of(identity.Source(str(tmp_path / "m.onnx")), identity.Digests(str(tmp_path)))
    assert list(found["data_files"]) == sorted(names)
