"""The rule for right answers, on arrays."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, strategies

from setup_tool.providers import MAIN, ON_CPU
from setup_tool.tune.measure import answers
from setup_tool.tune.measure.bench import Measured
from setup_tool.user_python.imprint_runtime.tuned.setting import Setting
from setup_tool.user_python.measure.outputs import Extent, compare

RANDOM = np.random.default_rng(0)
WAVE = RANDOM.normal(size=4000).astype("f")
BOXES = np.concatenate([RANDOM.uniform(0, 640, (1, 4, 300)), RANDOM.uniform(0, 0.3, (1, 80, 300))], 1).astype("f")


def judged(right, actual, on_cpu=(), varied=None, second_run=None):
    """Each is a list with one output for each call. `on_cpu` has such lists."""
    extent = Extent()
    for output in right:
        extent.add(output)

    def run(outputs, provider=MAIN, **more):
        pairs = enumerate(zip(right, outputs, strict=False))
        comparisons = [{"name": "y", "call": call, **compare(*pair, extent.quantities())} for call, pair in pairs]
        return Measured(Setting(provider.name), outputs=comparisons, **more)

    calls = list(range(len(right)))
    reference = run(second_run or right, ON_CPU, answered=calls, varied=calls if varied is None else varied)
    return answers.judged(run(actual), reference, [run(each, ON_CPU) for each in on_cpu])


def changed(array, where, value):
    array = array.copy()
    array[where] = value
    return array


@pytest.mark.parametrize(("factor", "agrees"), [(1, True), (1.0009, True), (1.0011, False), (1.01, False), (-1, False)])
def test_a_tenth_of_a_percent_is_right(factor, agrees):
    assert judged([WAVE], [WAVE * factor]).agrees is agrees


def test_both_the_largest_error_and_the_root_mean_square_count():
    largest = np.abs(WAVE).max()
    assert "largest error" in judged([WAVE], [changed(WAVE, 0, WAVE[0] + largest * 0.002)]).fault.words
    assert "root mean square" in judged([WAVE], [WAVE + largest * 0.0009]).fault.words


@pytest.mark.parametrize(("factor", "agrees"), [(1.19, True), (1.21, False)])
def test_twice_the_cpus_distance_from_itself_is_right(factor, agrees):
    assert judged([WAVE], [WAVE * factor], on_cpu=[[WAVE * 1.01], [WAVE * 0.9]]).agrees is agrees


@pytest.mark.parametrize("layout", [(0, 1, 2), (0, 2, 1)])
def test_scores_beside_boxes_have_their_own_scale(layout):
    def agrees(actual, on_cpu=BOXES):
        return judged([BOXES.transpose(layout)], [actual.transpose(layout)], [[on_cpu.transpose(layout)]]).agrees

    scores, boxes = np.s_[:, 4:], np.s_[:, :4]
    assert agrees(BOXES * 1.0005) is True
    assert agrees(changed(BOXES, scores, BOXES[scores] / 2)) is False
    assert agrees(changed(BOXES, scores, BOXES[scores] * 1.01)) is False
    assert agrees(changed(BOXES, scores, BOXES[scores] / 2), on_cpu=changed(BOXES, boxes, BOXES[boxes] + 5)) is False


def test_so_has_one_score_in_each_row_of_a_list_whose_length_varies():
    rows = [np.array([[3000, 200, 900, 4000, 0.9]] * count, "f") for count in (1, 3)]
    assert judged(rows, [row * [1, 1, 1, 1, 0.5] for row in rows]).agrees is False
    assert judged(rows[:1], [(rows[0] * [1, 1, 1, 1, 0.5]).astype("f")]).agrees is False


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo("f").min])
def test_a_mask_does_not_hide_the_values_beside_it(fill):
    masked = [np.where(np.arange(length) % 3, WAVE[:length], WAVE[:length] + fill).astype("f") for length in (10, 900)]
    assert judged(masked, [each * np.float32(0.9999) for each in masked]).agrees is True
    assert judged(masked, [np.where(each > -99, each * 0.99, each) for each in masked]).agrees is False
    assert judged(masked, [np.where(each > -99, each, each * 0.99) for each in masked]).agrees is False


def test_a_leap_of_the_cpus_in_one_call_excuses_no_other():
    calls, with_a_tie = [WAVE] * 9, [WAVE[::-1] / 9 + WAVE, *[WAVE] * 8]
    assert judged(calls, with_a_tie, on_cpu=[with_a_tie]).agrees is True
    assert judged(calls, [WAVE * 1.05] * 9, on_cpu=[with_a_tie]).agrees is False
    assert judged(calls[:2], [WAVE, WAVE * 1.05], on_cpu=[[WAVE * 1.1, WAVE]], varied=[1]).agrees is False
    assert judged(calls[:2], [WAVE, WAVE * 1.05], on_cpu=[[WAVE * 1.03, WAVE * 1.01]]).agrees is True


def test_labels_that_rounding_changes_in_many_places_are_still_not_just_anything():
    labels = np.arange(4000)
    on_cpu = [[labels + (labels < 300), labels]]
    assert judged([labels, labels], [labels * 0, labels], on_cpu).agrees is False
    assert judged([labels, labels], [labels + (labels > 3700), labels], on_cpu).compared_calls == 1


def test_a_call_with_small_answers_has_its_own_scale():
    assert judged([WAVE, WAVE / 100], [WAVE, WAVE / 101]).agrees is False


@given(strategies.integers(0, 10**6), strategies.sampled_from([(1, 384), (1, 1000), (5000,), (3, 7, 64)]))
def test_rounding_is_right_also_where_a_value_is_nearly_zero(seed, shape):
    random = np.random.default_rng(seed)
    right = random.normal(size=shape).astype("f")
    assert judged([right], [right + random.normal(0, 1e-5, shape).astype("f")]).agrees is True


@pytest.mark.parametrize("labels", [np.arange(200), np.arange(200).astype(str).astype(object), np.arange(200) % 2 == 0])
def test_whole_numbers_and_strings_are_equal_wherever_the_cpus_own_are(labels):
    other, elsewhere = changed(labels, 7, labels[8]), changed(labels, 9, labels[8])
    assert judged([labels], [labels]).agrees is True
    assert judged([labels], [other]).fault.words == "y differs in 1 of 200 places"
    assert judged([labels], [other], on_cpu=[[elsewhere]]).agrees is False
    assert judged([labels], [other], on_cpu=[[other]]).agrees is True


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_are_in_the_same_places(value):
    with_it = changed(WAVE, 3, value)
    assert judged([with_it], [with_it]).agrees is True
    for right, actual in ((WAVE, with_it), (with_it, WAVE), (with_it, -with_it), (with_it, with_it * 1.01)):
        assert judged([right], [actual]).agrees is False
    assert answers.is_gross(judged([WAVE], [with_it]).fault)


def test_shapes_are_equal_wherever_the_cpus_own_are():
    for other in (WAVE[:-1], WAVE.reshape(2, -1), WAVE.astype("d")):
        assert answers.is_gross(judged([WAVE], [other]).fault)
    assert judged([[WAVE[:2], WAVE[2:]]], [[WAVE[:3], WAVE[3:]]]).agrees is False
    assert judged([[{"a": 0.5}]], [[{"b": 0.5}]]).agrees is False
    unsteady = [[WAVE, WAVE[:-2]]]
    run = judged([WAVE, WAVE], [WAVE, WAVE[:-1]], on_cpu=unsteady)
    assert [run.agrees, run.compared_calls] == [True, 1]
    assert judged([WAVE, WAVE], [WAVE, WAVE[:-1] * np.nan], on_cpu=unsteady).agrees is False


def test_what_proves_nothing_is_not_called_right():
    assert judged([WAVE], [WAVE], varied=[]).agrees is None
    for blank in (WAVE[:0], WAVE * 0, WAVE * np.nan):
        assert judged([blank], [blank]).agrees is None
    assert judged([WAVE, WAVE], [WAVE]).agrees is None  # it ended early
    assert judged([WAVE], [WAVE], second_run=[WAVE * 1.001]).agrees is None
    assert judged([WAVE], [WAVE * 0], on_cpu=[[WAVE[::-1]]]).agrees is None
    assert judged([WAVE], [WAVE * 2], varied=[]).agrees is False


def test_the_figures_for_people():
    [output] = judged([np.array([3, 0], "f")], [np.array([3, 4], "f")]).judged_outputs
    assert (output.max_error, output.cosine) == (4, pytest.approx(0.6))


def test_comparing_takes_little_more_memory_than_one_copy():
    right = np.tile(BOXES, (100, 1, 1))
    actual = right * 1.0001
    judged([BOXES], [BOXES * 1.0001])  # numpy imports some of its modules only now
    tracemalloc.start()
    judged([right], [actual])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * right.nbytes
