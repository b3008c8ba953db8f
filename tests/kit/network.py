"""A certificate authority and a tunnelling proxy, on loopback."""

import base64
import datetime
import ipaddress
import select
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from .server import PATIENCE

PEM = serialization.Encoding.PEM


class Authority:
    """Company authorities often leave Basic Constraints not `critical`, which strict checking refuses."""

    def __init__(self, folder, critical=True):
        folder.mkdir()
        self._folder, self._key = folder, ec.generate_private_key(ec.SECP256R1())
        self.path = str(folder / "ca.pem")
        certificate = self._sign(folder.name, self._key, x509.BasicConstraints(True, None), critical)
        (folder / "ca.pem").write_bytes(certificate.public_bytes(PEM))

    def _sign(self, subject, key, extension, critical=False):
        def named(text):
            return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            named(self._folder.name),
            named(subject),
            key.public_key(),
            x509.random_serial_number(),
            now - day,
            now + day,
        )
        return builder.add_extension(extension, critical).sign(self._key, hashes.SHA256())

    def client(self):
        """A file with a certificate for 127.0.0.1 and its key."""
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = self._sign(
            "leaf", key, x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        )
        secret = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (self._folder / "leaf.pem").write_bytes(secret + certificate.public_bytes(PEM))
        return str(self._folder / "leaf.pem")

    def server_context(self, wants_client=False):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.client())
        if wants_client:
            context.load_verify_locations(self.path)
            context.verify_mode = ssl.CERT_REQUIRED
        return context


class Proxy(ThreadingHTTPServer):
    def __init__(self, password=None):
        super().__init__(("127.0.0.1", 0), _Tunnel)
        self.address, self.password, self.tunnels = f"http://127.0.0.1:{self.server_port}", password, 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass


class _Tunnel(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        expected = "Basic " + base64.b64encode(f"me:{self.server.password}".encode()).decode()
        if self.server.password and self.headers["Proxy-Authorization"] != expected:
            return self.send_error(407)
        self.server.tunnels += 1
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.send_response(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while ready := select.select(list(other), [], [], PATIENCE)[0]:
                if not (data := ready[0].recv(65536)):
                    break
                other[ready[0]].sendall(data)
        return None
