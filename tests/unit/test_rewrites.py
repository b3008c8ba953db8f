"""Each rewrite against the CPU, on drawn attributes and shapes. REWRITES=N draws N times as many.

REWRITES_ON=CUDAExecutionProvider runs the copies on a GPU, in a Python that has one.
"""

import itertools
import os
import random

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from setup_tool.user_python.graphs import child, rewriting, walk
from setup_tool.user_python.graphs.rewrites import REWRITES
from setup_tool.user_python.imprint_runtime.tuned import session_options
from setup_tool.user_python.imprint_runtime.tuned.guarded_session import GuardedSession
from setup_tool.user_python.imprint_runtime.tuned.identity import Source
from setup_tool.user_python.imprint_runtime.tuned.setting import Setting

from ..kit.models import parsed

ALL = [rewrite.name for rewrite in REWRITES]
OPSETS = [11, 12, 13, 17, 18, 22]
CPU = ["CPUExecutionProvider"]


def seeds(count):
    return range(count * int(os.environ.get("REWRITES", 1)))


class Drawn(random.Random):
    """A model that is built node by node. Its input is `x`."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numbers, self.nodes, self.weights = np.random.default_rng(seed), [], []
        self.opset, self.inputs = self.choice(OPSETS), {}

    def each(self, axes, least, most):
        return [self.randint(least, most) for _ in range(axes)]

    def floats(self, *shape):
        return self.numbers.standard_normal(shape, np.float32)

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def add(self, operator, *operands, outputs=1, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in operands]
        results = [f"v{len(self.nodes)}_{number}" for number in range(outputs)]
        domain, _, operator = operator.rpartition(".")
        self.nodes.append(helper.make_node(operator, names, results, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def padding(self, spans):
        mode = self.choice(["pads", "pads", "none", "VALID", "SAME_UPPER", "SAME_LOWER"])
        if mode == "pads":
            return {"pads": [self.randrange(span) for span in spans * 2]}
        return {} if mode == "none" else {"auto_pad": mode}

    def save(self, folder, rank, places=("graph", "graph", "branch", "loop", "function", "external")):
        """Its nodes and weights lie in one of the places where a model can have them."""
        place, nodes, weights, functions = self.choice(places), self.nodes, self.weights, []
        result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [f"x{axis}" for axis in range(rank)])]
        inputs += [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in self.inputs.items()]
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        if place == "branch":
            inputs.append(helper.make_tensor_value_info("yes", TensorProto.BOOL, []))
            branch = helper.make_graph(nodes, "branch", [], [result])
            nodes = [helper.make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch)]
        elif place == "loop":
            counter = helper.make_tensor_value_info("turn", TensorProto.INT64, [])
            flags = [helper.make_tensor_value_info(name, TensorProto.BOOL, []) for name in ("go", "again")]
            nodes = [*nodes, helper.make_node("Identity", ["go"], ["again"])]
            body = helper.make_graph(nodes, "body", [counter, flags[0]], [flags[1], result], weights)
            nodes = [helper.make_node("Loop", ["twice", ""], ["y"], body=body)]
            weights = [numpy_helper.from_array(np.array(2), "twice")]
        elif place == "function":
            names = ["x", *self.inputs, *(weight.name for weight in weights)]
            functions = [helper.make_function("local", "f", names, [result.name], nodes, opsets)]
            nodes, opsets = (
                [helper.make_node("f", names, ["y"], domain="local")],
                [*opsets, helper.make_opsetid("local", 1)],
            )
        else:
            nodes = [*nodes, helper.make_node("Identity", [result.name], ["y"])]
        output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
        graph = helper.make_graph(nodes, "g", inputs, [output], weights)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions, doc_string="mine")
        helper.set_model_props(model, {"classes": "cat, dog"})
        folder.mkdir()
        onnx.save(model, folder / "m.onnx", save_as_external_data=place == "external", size_threshold=100)
        return folder / "m.onnx"


def session_of(path, is_optimised=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not is_optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, CPU)


def session_of_copy(file):
    """As a program gets it."""
    setting = Setting(os.environ.get("REWRITES_ON", CPU[0]), {"use_tf32": "0"}, ALL)
    options = session_options.with_attributes(session_options.nothing(), log_severity_level=4, intra_op_num_threads=1)
    return GuardedSession(onnxruntime, setting, {}, Source(str(file)), options).session


def rewritten(path, names=ALL):
    return rewriting.rewritten_copy(onnxruntime, str(path), str(path.with_name("copy")), names, {})


def answer(session, feeds):
    """None where it raises."""
    try:
        return session.run(None, {each.name: feeds.get(each.name, np.array(True)) for each in session.get_inputs()})[0]
    except Exception:
        return None


def description(session):
    meta, values = session.get_modelmeta(), [*session.get_inputs(), *session.get_outputs()]
    return [(each.name, each.type, each.shape) for each in values], meta.description, meta.custom_metadata_map


def compare(path, calls, gone, names=ALL, tolerance=1e-4, may_fail=lambda x: 0 in x.shape[2:]):
    """Returns how many calls the copy answered. Where it raises, a program's own session would get the call."""
    original = session_of(path, is_optimised=False)
    rights = [answer(original, feeds) for feeds in calls]
    copy = rewritten(path, names)
    if not copy["rewrites"]:
        return 0
    assert not {node.op_type for node in walk.nodes_of(walk.load(copy["file"]))}.intersection(gone), path
    session, answered = session_of_copy(copy["file"]), 0
    as_loaded = session_of(path)
    if as_loaded.get_outputs()[0].shape:  # or the copy may know its rank, and `tune` then refuses it
        assert description(session) == description(as_loaded), path
    for feeds, right in zip(calls, rights, strict=True):
        actual, case = answer(session, feeds), f"{path}, {feeds['x'].shape}"
        if actual is None:
            assert right is None or may_fail(feeds["x"]), case
        else:
            assert right is not None, case
            assert actual.shape == right.shape, case
            np.testing.assert_allclose(actual, right, atol=tolerance * np.abs(right).max(initial=1), err_msg=case)
            answered += 1
    return answered


def drawn_calls(drawn, channels, axes):
    """Among them are an empty batch, and sizes at which no window fits."""
    shapes = [
        [drawn.randint(1, 3), channels, *drawn.each(axes, least, most)] for least, most in [(7, 13)] * 2 + [(1, 4)]
    ]
    shapes += [[0, channels, *drawn.each(axes, 7, 9)], [2, channels * 2, *drawn.each(axes, 7, 9)]]
    return [{"x": drawn.floats(*shape)} for shape in shapes]


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_convolutions(tmp_path, operator):
    answered = 0
    for seed in seeds(60):
        drawn = Drawn(seed)
        axes, groups, inputs, outputs = drawn.each(4, 1, 3)
        most = drawn.choice([1, 3, 3, 3])
        kernel, strides, dilations = (
            drawn.each(axes, 1, most + 1),
            drawn.each(axes, 1, 2 * most - 1),
            drawn.each(axes, 1, 2),
        )
        kernel, dilations = [1] * axes if most == 1 else kernel, drawn.choice([dilations, [1] * axes])
        attributes = drawn.padding([size + 2 * (most > 1) for size in kernel])
        if operator == "Conv":
            weights = drawn.floats(groups * outputs, inputs, *kernel)
        else:
            weights = drawn.floats(groups * inputs, outputs, *kernel)
            attributes["output_padding"] = [drawn.randrange(stride) for stride in strides]
        bias = drawn.choice([[], [drawn.floats(groups * outputs)]])
        drawn.add(operator, "x", weights, *bias, group=groups, strides=strides, dilations=dilations, **attributes)
        calls = drawn_calls(drawn, groups * inputs, axes)
        calls.append({"x": drawn.floats(1, groups * inputs, *[0] * axes)})
        path = drawn.save(tmp_path / str(seed), 2 + axes)
        answered += compare(path, calls, ["Conv", "ConvTranspose"])
    assert answered > 2.5 * len(seeds(60))


def test_pools(tmp_path):
    answered = 0
    for seed in seeds(80):
        drawn = Drawn(seed)
        axes, operator = drawn.randint(1, 3), drawn.choice(["AveragePool", "MaxPool"])
        kernel = drawn.each(axes, 1, 4)
        attributes = {"kernel_shape": kernel, "strides": drawn.each(axes, 1, 3), **drawn.padding(kernel)}
        attributes["ceil_mode"] = drawn.random() < 0.2
        if operator == "AveragePool":
            attributes["count_include_pad"] = drawn.randint(0, 1)
        if (operator == "MaxPool" or drawn.opset > 18) and drawn.random() < 0.2:
            attributes["dilations"] = drawn.each(axes, 1, 2)
        if drawn.random() < 0.15:
            operator, attributes = f"Global{operator}", {}
        drawn.add(operator, "x", **attributes)
        calls = [
            *drawn_calls(drawn, 2, axes),
            {"x": drawn.floats(1, 2, *[0] * axes)},
            {"x": drawn.floats(1, 0, *[7] * axes)},
        ]
        path = drawn.save(tmp_path / str(seed), 2 + axes)
        # The CPU also answers where a window is larger than the tensor.
        answered += compare(path, calls, [operator], may_fail=lambda x: 0 in x.shape[1:] or min(x.shape[2:]) < 4)
    assert answered > 2 * len(seeds(80))


def test_batch_norms(tmp_path):
    for seed in seeds(15):
        drawn = Drawn(seed)
        axes, channels = drawn.randint(0, 3), drawn.randint(2, 5)
        parameters = [*drawn.floats(3, channels), np.abs(drawn.floats(channels))]
        drawn.add("BatchNormalization", "x", *parameters, epsilon=drawn.choice([1e-5, 0.3]))
        calls = [*drawn_calls(drawn, channels, axes), {"x": drawn.floats(2, 1, *[3] * axes)}]
        assert compare(drawn.save(tmp_path / str(seed), 2 + axes), calls, ["BatchNormalization"]) == 4


def quantised_product(drawn, columns):
    """Returns the shape of its input."""
    kind, form = drawn.choice([np.int8, np.uint8]), drawn.choice(["matrix", "matrix", "kernel", "fused", "half"])
    shape = (columns, 4, 3) if form == "kernel" else (4, columns)
    per_column = () if form == "kernel" or drawn.random() < 0.5 else (columns,)
    kind = np.uint8 if form == "kernel" else kind
    weights, zero_point = (drawn.numbers.integers(0, 64, each).astype(kind) for each in (shape, per_column))
    scale = np.abs(drawn.floats(*per_column)).astype(np.float32)
    if form == "fused":
        drawn.add("com.microsoft.DynamicQuantizeMatMul", "x", weights, scale, zero_point, drawn.floats(columns))
        return [3, 4]
    values, its_scale, its_zero_point = drawn.add("DynamicQuantizeLinear", "x", outputs=3)
    if form == "half":
        drawn.add("com.microsoft.MatMulIntegerToFloat", values, weights, its_scale, scale, its_zero_point, zero_point)
        return [3, 4]
    attributes = {"strides": [2], **drawn.padding([3])} if form == "kernel" else {}
    operator = "ConvInteger" if form == "kernel" else "MatMulInteger"
    product = drawn.add(operator, values, weights, its_zero_point, *drawn.choice([[zero_point], []]), **attributes)
    scales = drawn.add("Mul", *drawn.sample([its_scale, drawn.constant(scale)], 2))
    drawn.add("Mul", *drawn.sample([drawn.add("Cast", product, to=TensorProto.FLOAT), scales], 2))
    return [4, 9] if form == "kernel" else [3, 4]


@pytest.mark.parametrize("name", ["floats", "rounded"])
def test_quantised_products(tmp_path, name):
    for seed in seeds(25):
        drawn = Drawn(seed)
        shape = quantised_product(drawn, drawn.randint(2, 5))
        x = drawn.floats(3, *shape)
        calls = [{"x": each} for each in (x, x[:1] * 1000, np.abs(x) + 1, -np.abs(x) - 1, x * 0)]
        if name == "floats":  # whose answers are equal on inputs that 8 bits hold exactly
            x = np.clip(np.rint(x * 50), -100, 155)
            x.flat[:2] = -100, 155
            calls = [{"x": each} for each in (x, x[:1] / 8, x + 100, x - 155, x * 0)]
        gone = ["DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulInteger", "ConvInteger"]
        assert compare(drawn.save(tmp_path / str(seed), 3), calls, gone, [name]) == 5


def attention(drawn, heads, size, width, mask_shape=None, axis=None, keys_from="x"):
    def projected(x, *orders):
        y = drawn.add("MatMul", x, drawn.floats(width, heads * size))
        if drawn.random() < 0.7:
            y = drawn.add("Add", *drawn.sample([y, drawn.constant(drawn.floats(heads * size))], 2))
        y = drawn.add("Reshape", y, np.array([0, 0, drawn.choice([heads, heads, -1]), size]))
        for order in orders:
            y = drawn.add("Transpose", y, perm=order)
        return y

    by_head, factor = [0, 2, 1, 3], np.float32(drawn.uniform(0.1, 0.5))
    queries = projected("x", by_head)
    keys = projected(keys_from, *drawn.choice([[[0, 2, 3, 1]], [by_head, [0, 1, 3, 2]]]))
    scaling = drawn.choice(["before", "Mul", "Div", "none"])
    if scaling == "before":
        queries, keys = drawn.add("Mul", queries, factor), drawn.add("Mul", keys, factor)
    scores = drawn.add("MatMul", queries, keys)
    if scaling in ("Mul", "Div"):
        scores = drawn.add(scaling, scores, factor if scaling == "Mul" else 1 / factor)
    if mask_shape:
        drawn.inputs["mask"] = [f"m{place}" for place in range(len(mask_shape))]
        scores = drawn.add("Add", *drawn.sample([scores, "mask"], 2))
    weights = drawn.add("Softmax", scores, axis=axis or drawn.choice([3, -1]))
    drawn.add("Transpose", drawn.add("MatMul", weights, projected("x", by_head)), perm=by_head)


def test_attention_with_any_mask(tmp_path):
    for seed in seeds(40):
        drawn = Drawn(seed)
        heads, size, width = drawn.each(3, 2, 5)
        mask_shape, calls = drawn.choice([None, "b11t", "b11t", "b1tt", "1htt", "bhtt", "tt", "t"]), []
        attention(drawn, heads, size, width, mask_shape)
        for batch, tokens in [(1, 1), drawn.each(2, 2, 6), drawn.each(2, 2, 6), (0, 3)]:
            shape = [{"1": 1, "b": batch, "h": heads, "t": tokens}[letter] for letter in mask_shape or ""]
            values = drawn.choice(
                [[0, np.finfo(np.float32).min], [0, -10000], [-1, 0.5, 2], [np.finfo(np.float32).min]]
            )
            calls.append(
                {"x": drawn.floats(batch, tokens, width), "mask": drawn.numbers.choice(values, shape).astype("f")}
            )
        path = drawn.save(tmp_path / str(seed), 3)
        assert compare(path, calls, ["Softmax"], tolerance=2e-3, may_fail=lambda x: not x.size) >= 3


def test_spectrograms(tmp_path):
    for seed in seeds(16):
        drawn = Drawn(seed)
        drawn.opset, size, step = drawn.choice([17, 22]), drawn.choice([4, 7, 16, 20]), np.array(drawn.randint(1, 9))
        window, length = drawn.choice(
            [(drawn.floats(size), np.array(size)), (drawn.floats(size), ""), ("", np.array(size))]
        )
        drawn.add("STFT", "x", step, window, length, onesided=drawn.randint(0, 1))
        last = drawn.choice([[], [1]])
        calls = [{"x": drawn.floats(batch, samples, *last)} for batch, samples in [(1, size), (3, 50), (1, size - 1)]]
        assert compare(drawn.save(tmp_path / str(seed), 2 + len(last)), calls, ["STFT"]) >= 2


def test_a_spectrogram_has_the_cpus_phase_where_the_formula_has_none(tmp_path):
    drawn = Drawn(0)
    drawn.opset = 17
    drawn.add("STFT", "x", np.array(5), np.hanning(20).astype("f"), np.array(20))
    path, feeds = drawn.save(tmp_path / "m", 2, ["graph"]), {"x": drawn.floats(1, 5000)}
    right, actual = (answer(session_of(each), feeds)[..., [0, -1], 1] for each in (path, rewritten(path)["file"]))
    assert np.mean(np.sign(right) == np.sign(actual)) > 0.8


def _old_opset(drawn):
    drawn.opset = 10
    drawn.add("Conv", "x", drawn.floats(2, 2, 3))


def _weights_as_an_input(drawn):
    drawn.inputs["kernel"] = [2, 2, 3]
    drawn.add("Conv", "x", "kernel")


def _weights_that_a_call_may_override(drawn):
    drawn.add("Conv", "x", drawn.floats(2, 2, 3))
    drawn.inputs["w0"] = [2, 2, 3]


def _half_precision(drawn):
    y = drawn.add("Conv", drawn.add("Cast", "x", to=TensorProto.FLOAT16), drawn.floats(2, 2, 3).astype(np.float16))
    drawn.add("Cast", y, to=TensorProto.FLOAT)


def _scale_of_another_tensor(drawn):
    values, _, zero_point = drawn.add("DynamicQuantizeLinear", "x", outputs=3)
    other = drawn.add("DynamicQuantizeLinear", drawn.add("Exp", "x"), outputs=3)[1]
    product = drawn.add("Cast", drawn.add("MatMulInteger", values, np.ones((4, 2), np.uint8), zero_point), to=1)
    drawn.add("Mul", product, drawn.add("Mul", other, np.float32(2)))


NOT_UNDERSTOOD = {
    "an old opset": _old_opset,
    "weights as an input": _weights_as_an_input,
    "weights that a call may override": _weights_that_a_call_may_override,
    "half precision": _half_precision,
    "the scale of another tensor": _scale_of_another_tensor,
    "an output's shape": lambda drawn: drawn.add("ConvTranspose", "x", drawn.floats(2, 2, 3), output_shape=[9]),
    "a pool's indices": lambda drawn: drawn.add(
        "Cast", drawn.add("MaxPool", "x", kernel_shape=[2], outputs=2)[1], to=1
    ),
    "a softmax over queries": lambda drawn: attention(drawn, 2, 2, 4, axis=2),
    "keys of another tensor": lambda drawn: attention(drawn, 2, 2, 4, keys_from=drawn.add("Exp", "x")),
}


@pytest.mark.parametrize("build", NOT_UNDERSTOOD.values(), ids=NOT_UNDERSTOOD)
def test_what_is_not_understood_is_left_alone(tmp_path, build):
    drawn = Drawn(0)
    build(drawn)
    assert rewritten(drawn.save(tmp_path / "m", 3, ["graph"])) == {"rewrites": []}


AROUND_A_CONVOLUTION = {
    "an output that declares a wrong rank": """(float[?, ?, ?] r, float[?, ?, ?] y) { c = Conv(x, k)
        sizes = Shape(c) all = Cast <to = 9> (sizes) shape = Compress(sizes, all)
        r = Reshape(c, shape) y = GlobalMaxPool(r) }""",
    "a node that nothing reads": """(float[?, ?, ?, ?] y) {
        shape = Constant <value = int64[1] {18}> () unread = Reshape(x, shape) y = Conv(x, k) }""",
    "a branch with an output's name": """(float[?] y) { c = Conv(x, k) sum = ReduceSum <keepdims = 0> (c)
        yes = Cast <to = 9> (sum) y = If(yes) <then_branch = a () => (float[?] y) { y = Relu(c) },
        else_branch = b () => (float[?] y) { y = Neg(c) }> }""",
}


@pytest.mark.parametrize("text", AROUND_A_CONVOLUTION.values(), ids=AROUND_A_CONVOLUTION)
def test_what_lies_around_a_rewritten_node_stays(tmp_path, text):
    drawn, model = Drawn(0), parsed(f"g (float[n, 2, h, w] x) => {text}")
    model.graph.initializer.append(numpy_helper.from_array(drawn.floats(2, 2, 2, 2), "k"))
    model.graph.output.sort(key=lambda output: output.name != "y")
    onnx.save(model, tmp_path / "m.onnx")
    assert compare(tmp_path / "m.onnx", [{"x": drawn.floats(1, 2, 3, size)} for size in (3, 4)], ["Conv"])


def test_a_model_from_before_initializers_could_be_constants_keeps_its_inputs(tmp_path):
    drawn = Drawn(0)
    _weights_that_a_call_may_override(drawn)
    drawn.opset = 11
    path = drawn.save(tmp_path / "m", 3, ["graph"])
    model = onnx.load(path)
    model.ir_version = 3
    onnx.save(model, path)
    assert compare(path, [{"x": drawn.floats(1, 2, 9)}], ["Conv"]) == 1


def test_a_copy_depends_on_the_model_alone_and_its_random_numbers_are_fixed_alike(tmp_path):
    copies, fixed = [], []
    for folder in ("here", "there"):
        drawn = Drawn(0)
        noises = [drawn.add("RandomNormalLike", "x") for _ in range(2)]
        drawn.add("Sub", *(drawn.add("Conv", noise, drawn.floats(2, 2, 3)) for noise in reversed(noises)))
        path = drawn.save(tmp_path / folder, 3, ["graph"])
        copies.append(rewritten(path))
        fixed += [child.facts_of(str(path), str(path.with_name("fixed")))["copy"], copies[-1]["to_compare"]]
    assert copies[0]["sha256"] == copies[1]["sha256"]
    feeds = {"x": np.zeros((1, 2, 9), "f")}
    for one, other in itertools.pairwise(answer(session_of(path), feeds) for path in fixed):
        np.testing.assert_allclose(one, other, atol=1e-5)
    session = session_of(copies[0]["file"])
    assert not np.allclose(answer(session, feeds), answer(session, feeds))
