"""pip is the specification of the network: each case runs through real pip and through us, on the same servers."""

import json
import os
import sys

import pytest

import setup_tool
from setup_tool._plumbing.redaction import safe_address
from setup_tool.lockfile import Pin
from setup_tool.messages import silent
from setup_tool.options import Options
from setup_tool.wheels.cache import Cache
from setup_tool.wheels.configuration import configured_sources
from setup_tool.wheels.fetch import Fetcher

from .kit import wheels
from .kit.network import Authority, Proxy
from .kit.server import Server
from .kit.world import posix_only

DEAD = "http://127.0.0.1:9"
CASES = []


def case(function):
    """It sets the servers up, and returns variables. A `check` among them must hold after our download."""
    CASES.append(function)
    return function


class Lab:
    def __init__(self, world):
        self.world, self.folder, self.closing = world, world.folder, []
        self.authority = Authority(world.folder / "ca")

    def server(self, tls=None, **settings):
        self.closing.append(Server(self.world.files, tls))
        vars(self.closing[-1]).update(settings)
        return self.closing[-1]

    def secure(self, **settings):
        return self.server(self.authority.server_context(), **settings)

    def proxy(self, **settings):
        self.closing.append(Proxy(**settings))
        return self.closing[-1]

    def file(self, name, text):
        (self.folder / name).write_text(text)
        return str(self.folder / name)


@case
def an_authority_whose_constraints_are_not_critical(lab):
    lax = Authority(lab.folder / "lax", critical=False)
    return {"PIP_INDEX_URL": lab.server(lax.server_context()).url, "PIP_CERT": lax.path}


@case
def cert_beside_the_systems_store(lab):
    if sys.platform != "linux":
        pytest.skip("SSL_CERT_FILE names the system's store only on Linux")
    other = Authority(lab.folder / "other")
    return {"PIP_INDEX_URL": lab.secure().url, "SSL_CERT_FILE": lab.authority.path, "PIP_CERT": other.path}


@case
def requests_ca_bundle(lab):
    return {"PIP_INDEX_URL": lab.secure().url, "REQUESTS_CA_BUNDLE": lab.authority.path}


@case
def a_trusted_host_behind_https_proxy(lab):
    proxy = lab.proxy()
    variables = {"PIP_INDEX_URL": lab.secure().url, "PIP_TRUSTED_HOST": "127.0.0.1", "HTTPS_PROXY": proxy.address}
    return variables | {"check": lambda: proxy.tunnels}


@case
def a_trusted_host_that_wants_a_client_certificate(lab):
    server = lab.server(lab.authority.server_context(wants_client=True))
    return {"PIP_INDEX_URL": server.url, "PIP_TRUSTED_HOST": "127.0.0.1", "PIP_CLIENT_CERT": lab.authority.client()}


@case
def a_socks_all_proxy_beside_https_proxy(lab):
    proxies = {"ALL_PROXY": "socks5://127.0.0.1:9", "HTTPS_PROXY": lab.proxy().address}
    return {"PIP_INDEX_URL": lab.secure().url, "PIP_CERT": lab.authority.path, **proxies}


@case
def a_proxy_with_a_password(lab):
    proxy = lab.proxy(password="p@ss").address.replace("//", "//me:p%40ss@")
    return {"PIP_INDEX_URL": lab.secure().url, "PIP_CERT": lab.authority.path, "PIP_PROXY": proxy}


@case
def a_plain_proxy_without_a_scheme(lab):
    return {"PIP_INDEX_URL": f"{DEAD}/simple", "PIP_PROXY": lab.server().address.removeprefix("http://")}


@case
def no_proxy(lab):
    return {"HTTP_PROXY": DEAD, "NO_PROXY": "127.0.0.0/8"}


@case
def an_empty_proxy_in_a_stronger_file(lab):
    (lab.folder / "xdg/pip").mkdir(parents=True)
    lab.file("xdg/pip/pip.conf", f"[global]\nproxy = {DEAD}\n")
    return {"XDG_CONFIG_DIRS": lab.folder / "xdg", "PIP_CONFIG_FILE": lab.file("mine.conf", "[global]\nproxy =\n")}


@case
def a_token_as_the_user(lab):
    return {"PIP_INDEX_URL": lab.server(login="TOKEN:").url.replace("//", "//TOKEN@")}


@case
def a_password_with_a_space_and_an_at_sign(lab):
    return {"PIP_INDEX_URL": lab.server(login="me:s3 c@t").url.replace("//", "//me:s3 c%40t@")}


@case
def netrc(lab):
    netrc = lab.file("netrc", "machine 127.0.0.1 login me password s3cret\n")
    return {"PIP_INDEX_URL": lab.server(login="me:s3cret").url, "NETRC": netrc}


@case
def the_keyring_program(lab):
    if os.name == "nt":
        pytest.skip("the stand-in is a shell script")
    answer = json.dumps({"username": "me", "password": "s3cret"})
    script = f"#!/bin/sh\ncase \"$*\" in *json*) echo '{answer}';; *) echo s3cret;; esac\n"
    os.chmod(lab.file("bin/keyring", script), 0o755)
    url = lab.server(login="me:s3cret").url.replace("//", "//me@")
    return {
        "PIP_INDEX_URL": url,
        "PIP_KEYRING_PROVIDER": "subprocess",
        "PYTHON_KEYRING_BACKEND": "keyring.backends.null.Keyring",
    }


@case
def too_many_requests_with_retry_after(lab):
    server = lab.server(is_busy=True)

    def was_refused():
        refused, server.is_busy = not server.is_busy, True  # and pip is next
        return refused

    return {"PIP_INDEX_URL": server.url, "check": was_refused}


@case
def an_extra_index_that_forbids_what_it_lacks(lab):
    return {"PIP_INDEX_URL": lab.server(refuses=403).url, "PIP_EXTRA_INDEX_URL": lab.world.server.url}


@case
def an_index_that_is_down_and_addresses_that_are_none(lab):
    extras = f"bob:x@nowhere/simple {lab.world.server.url}"
    return {"PIP_INDEX_URL": f"{DEAD}/simple", "PIP_EXTRA_INDEX_URL": extras, "PIP_FIND_LINKS": "no-such-folder"}


@case
def compressed_html_without_hashes_behind_a_redirect(lab):
    server = lab.server(html=True, hashes=False, compresses=True)
    return {"PIP_INDEX_URL": f"{server.address}/moved"}


@case
def a_local_page_of_links(lab):
    page = lab.file("links.html", f'<base href="{lab.secure().address}/files/"><a href="acme-1-py3-none-any.whl">x</a>')
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": (lab.folder / page).as_uri(), "PIP_CERT": lab.authority.path}


@pytest.fixture
def lab(world, in_process, monkeypatch):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)
        world.env.pop(name, None)
    made = Lab(world)
    made.pin = Pin("acme", "1", frozenset([wheels.sha256(wheels.wheel(world.files, "acme", "1"))]))
    yield made
    for each in made.closing:
        each.close()


def download(lab, monkeypatch, variables, **options):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    sources = configured_sources(Options(**options))
    with Fetcher(sources, Cache(lab.folder / "cache"), ["py3-none-any"], "here", silent) as fetcher:
        return fetcher.wheels(fetcher.find([lab.pin]))


@posix_only
@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
@pytest.mark.parametrize("arrange", CASES, ids=lambda function: function.__name__)
def test_where_pip_succeeds_so_do_we(lab, monkeypatch, arrange):
    variables = arrange(lab)
    check = variables.pop("check", lambda: True)
    [path] = download(lab, monkeypatch, variables)
    assert (wheels.sha256(path) in lab.pin.hashes, bool(check())) == (True, True)
    lab.world.env |= variables
    assert "Successfully" in lab.world.pip("download", "--no-cache-dir", "--no-deps", "-d", "by pip", "acme==1")


def refusal(*arguments, **options):
    with pytest.raises(setup_tool.SetupError) as error:
        download(*arguments, **options)
    return error.value


def test_a_certificate_goes_unchecked_only_for_a_trusted_host(lab, monkeypatch):
    server = lab.secure()
    error = refusal(lab, monkeypatch, {"PIP_INDEX_URL": server.url, "PIP_TRUSTED_HOST": "127.0.0.1:1 other.example"})
    assert ("certificate" in error.message, server.requests) == (True, [])
    assert refusal(lab, monkeypatch, {"PIP_CERT": "nowhere.pem"}).code == "pip_config_invalid"


def test_offline_opens_no_connection(lab, monkeypatch):
    variables = a_local_page_of_links(lab) | {"ALL_PROXY": "socks5://127.0.0.1:9"}
    assert refusal(lab, monkeypatch, variables, offline=True).code == "wheel_missing"
    assert lab.closing[0].connections == 0


def test_a_server_that_never_ends_is_given_up_on(lab, monkeypatch):
    lab.world.server.faults["acme"] = ["endless"]
    assert "more than was announced" in refusal(lab, monkeypatch, {}).message


def test_a_captive_portal_is_named_and_endless_retries_are_a_number(lab, monkeypatch):
    server = lab.server(page=(b"<html><form>Welcome to the hotel</form></html>", "text/html"))
    error = refusal(lab, monkeypatch, {"PIP_INDEX_URL": server.url, "PIP_RETRIES": "inf", "PIP_TIMEOUT": "inf"})
    assert (error.code, "sign in" in error.message, "lock" in error.fix) == ("index_unreachable", True, False)
    assert safe_address(server.url) in error.message
