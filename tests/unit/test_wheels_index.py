"""What an index's page offers, which wheel is taken, and when a request is tried again."""

import json
from contextlib import suppress
from itertools import count
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from setup_tool.lockfile import Pin
from setup_tool.wheels.cache import best_first
from setup_tool.wheels.index import JSON, Index, Link, offers_in, read_page
from setup_tool.wheels.network import Network, NetworkError, from_status
from setup_tool.wheels.sources import Role, Source, Sources

PAGE, WHEEL = "https://a.example/simple/acme/", "acme-1-py3-none-any.whl"


def test_both_kinds_of_page_say_the_same():
    href = f"../{WHEEL}#sha256=AB"
    html = f'<a href="{href}" data-requires-python="&gt;=3.9" data-yanked data-core-metadata="true">x</a><a name="x">'
    file = {"url": href, "hashes": {"sha256": "AB"}, "requires-python": ">=3.9", "yanked": "why", "core-metadata": True}
    expected = [Link(PAGE, href, "ab", None, ">=3.9", is_yanked=True, has_metadata=True)]
    assert read_page(html.encode(), "text/html", PAGE) == expected
    assert read_page(json.dumps({"files": [file]}).encode(), JSON, PAGE) == expected
    assert [offer.url for offer in offers_in(expected, "acme", "1.0")] == [f"https://a.example/simple/{WHEEL}"]


@pytest.mark.parametrize(
    "href",
    [
        "other-1-py3-none-any.whl",
        "acme-2-py3-none-any.whl",
        "acme-1.tar.gz",
        f"file:///home/me/{WHEEL}",
        f"ftp://a.example/{WHEEL}",
        "acme-1-py3-none-..%2f..%2fany.whl",
        f"acme-1-py3-none-{'x' * 250}.whl",
    ],
)
def test_only_a_wheel_of_that_release_with_a_plain_name_and_a_remote_address_is_offered(href):
    assert offers_in([Link(PAGE, href)], "acme", "1") == []


ODD = st.sampled_from([None, True, -1, 1e400, "", "\ud800", "\0", "http://[", WHEEL, f"//x/{WHEEL}", [], {"sha256": 1}])
FILE = st.fixed_dictionaries({"url": st.just(WHEEL) | ODD}, optional=dict.fromkeys(("hashes", "size", "yanked"), ODD))
HTML = ["<a", " href=", '"', WHEEL, "#sha256=", ">", "<![foo[", "<base href='http://['>", "&#x110000;", "%2f", "\0"]


@settings(max_examples=100)
@given(
    st.tuples((st.lists(FILE | ODD, max_size=3) | ODD).map(lambda files: json.dumps({"files": files})), st.just(JSON))
    | st.tuples(st.lists(st.sampled_from(HTML), max_size=12).map("".join), st.just("text/html"))
)
@example(("<![foo[ x ]]>", "text/html"))
@example(("[" * 100_000, JSON))
@example(("[]", JSON))
def test_any_page_gives_sound_offers_or_is_no_page(page):
    with suppress(NetworkError):
        for offer in offers_in(read_page(page[0].encode(), page[1], PAGE), "acme"):
            assert (offer.name, offer.url[:8]) == (WHEEL, "https://")
            assert offer.link.size is None or offer.link.size > 0
            assert offer.link.sha256 is None or isinstance(offer.link.sha256, str)


def test_an_odd_entry_does_not_hide_the_rest_of_a_page():
    page = json.dumps({"files": [None, {"url": WHEEL, "hashes": ["sha256"]}]})
    assert read_page(page.encode(), JSON, PAGE) == [Link(PAGE, WHEEL)]


def test_a_single_wheel_over_plain_http_needs_a_trusted_host_too():
    source = Source(f"http://a.example/{WHEEL}", False, Role.LINKS)
    assert "plain HTTP" in str(Index(Sources((source,))).page(source, "acme").error)
    assert Index(Sources((source,), trusted_hosts=("a.example",))).page(source, "acme").links


def test_the_timeout_starts_short_and_grows_to_pips():
    timeouts = []

    def stalling(timeout):
        timeouts.append(timeout)
        raise NetworkError("it timed out", temporary=True)

    stop = SimpleNamespace(wait=lambda seconds: None)
    with pytest.raises(NetworkError):
        Network(Sources((), timeout=600, retries=3), stop).persist(stalling)
    assert timeouts == [15, 30, 60, 600]


def test_wheels_are_taken_in_the_order_of_the_targets_tags():
    names = [WHEEL, "acme-1-cp27-none-any.whl", "acme-1.0-cp311.cp312-none-any.whl", "acme-2-cp312-none-any.whl"]
    names += ["other-1-cp312-none-any.whl", "notes.txt"]
    best = best_first(map(Path, names), Pin("acme", "1", frozenset()), ["cp312-none-any", "py3-none-any"])
    assert [path.name for path in best] == [names[2], WHEEL]


class Pauses(list):
    """Stands for a Stop that is never set, and does not sleep."""

    wait = list.append

    def check(self):
        pass


def pauses_until_it_gives_up(error, progress=lambda: 0, **settings):
    def attempt(timeout):
        raise error

    pauses = Pauses()
    with pytest.raises(NetworkError):
        Network(Sources((), **settings), pauses).persist(attempt, progress)
    return pauses


def test_only_a_temporary_failure_is_tried_again_and_as_late_as_the_server_asks():
    assert pauses_until_it_gives_up(from_status(503, ""), retries=3) == [0.25, 0.5, 1]
    assert pauses_until_it_gives_up(from_status(429, "7"), retries=2) == [7, 7]
    assert pauses_until_it_gives_up(from_status(429, "Fri, 01 Jan 9999 00:00:00 GMT"), retries=1) == [300]
    assert pauses_until_it_gives_up(from_status(404, "7")) == []
    assert pauses_until_it_gives_up(from_status(503, ""), is_impatient=True) == []


def test_a_try_that_gets_further_is_not_counted():
    megabytes = count()
    pauses = pauses_until_it_gives_up(from_status(503, ""), lambda: min(next(megabytes), 6) << 20, retries=0)
    assert len(pauses) == 3


def test_a_body_that_never_ends_is_given_up_on():
    response = SimpleNamespace(headers={}, raw=SimpleNamespace(read=lambda size, **_: bytes(size)))
    with pytest.raises(NetworkError, match="more than was announced"):
        list(Network(Sources(()), Pauses()).blocks(response, timeout=600, most=1_000_000))


def test_a_read_that_never_fills_its_block_is_ended():
    shut = Event()
    raw = SimpleNamespace(read=lambda size, **_: shut.wait(600) and b"", shutdown=shut.set)
    with pytest.raises(NetworkError, match="too slowly"):
        list(Network(Sources(()), Pauses()).blocks(SimpleNamespace(headers={}, raw=raw), timeout=0.01, most=100))


@pytest.mark.parametrize(
    ("url", "may"),
    [
        ("https://a.example", True),
        ("http://127.0.0.1", True),
        ("http://b.example:81", True),
        ("http://b.example", False),
    ],
)
def test_plain_http_is_for_this_machine_and_trusted_hosts(url, may):
    assert Network(Sources((), trusted_hosts=("B.example:81",)), Pauses()).may_list_from(url) is may
