"""Real object stores on the loopback interface, with dummy credentials."""

import contextlib
import json
import re
import socket
import ssl
import subprocess
import sys
import time

import trustme

from checkpoint import CheckpointOptions
from checkpoint.storage import storage_for


def free_ports(count):
    with contextlib.ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class Server:
    """Subclasses set `command` and `settings`. It has one bucket, named "bucket"."""

    scheme = "s3"

    def __init__(self, folder):
        self.folder, self.log, [self.port] = folder, folder / "log", free_ports(1)
        self.endpoint = f"http://127.0.0.1:{self.port}"

    @property
    def settings(self):
        config = {"retries": {"max_attempts": 0}, "read_timeout": 20}
        login = {"key": "dummy", "secret": "dummy"}
        return {"endpoint_url": self.endpoint, "config_kwargs": config, **login}

    @property
    def options(self):
        return CheckpointOptions(storage_options=self.settings)

    @property
    def fs(self):
        return storage_for(f"{self.scheme}://", self.options).fs

    def start(self):
        with open(self.log, "a") as log:
            command = list(map(str, self.command))
            self.process = subprocess.Popen(command, stderr=log, stdout=log, cwd=self.folder)
        deadline = time.monotonic() + 90
        while not self._is_ready():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.1)

    def _is_ready(self):
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", self.port)).close()
            self.make_bucket()
            # A SeaweedFS that has just started fails the first requests that come side by side.
            self.fs.pipe({f"bucket/ready/{number}": bytes(1 << 20) for number in range(10)})
            return True
        return False

    def make_bucket(self):
        if not self.fs.exists("bucket"):
            self.fs.mkdir("bucket")

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def running(self):
        try:
            self.start()
            yield self
        finally:
            self.kill()


class Moto(Server):
    """It checks S3's rules, such as the sizes of parts, and logs each request."""

    @property
    def command(self):
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self.port]

    @contextlib.contextmanager
    def requests(self):
        seen, start = [], len(self.log.read_text())
        yield seen
        seen += re.findall(r"(GET|HEAD|PUT|POST|DELETE) (\S+)", self.log.read_text()[start:])


class Web(Moto):
    """Written as S3 and read as a web site, both over TLS."""

    def __init__(self, folder):
        super().__init__(folder)
        self.endpoint = f"https://127.0.0.1:{self.port}"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        trust = ssl.create_default_context(cafile=folder / "ca.pem")
        self.web_options = CheckpointOptions(storage_options={"ssl": trust})

    @property
    def command(self):
        return [*super().command, "--ssl-cert", "server.pem", "--ssl-key", "server.pem"]

    @property
    def settings(self):
        return super().settings | {
            "client_kwargs": {"verify": str(self.folder / "ca.pem")},
            "s3_additional_kwargs": {"ACL": "public-read"},
        }


class SeaweedFS(Server):
    """It keeps its objects on the disk, so it can be killed and started again."""

    def __init__(self, folder):
        super().__init__(folder)
        login = {"accessKey": "dummy", "secretKey": "dummy"}
        user = {"name": "test", "credentials": [login], "actions": ["Admin", "Read", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        # A second volume would take 15 seconds to make.
        (folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
        names = [f"{part}.port{x}" for part in ("master", "volume", "filer") for x in ("", ".grpc")]
        ports = [port for port in free_ports(8) if port != self.port]
        self.command = [
            *("weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-dir=.", "-master.electionTimeout=1s", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.config=s3.json", f"-s3.port={self.port}", "-s3.port.iceberg=0"),
            "-s3.localSocket=s3.sock",
            *map("-{}={}".format, [*names, "s3.port.grpc"], ports),
        ]


class CloudStorageEmulator(Server):
    scheme = "gs"

    @property
    def command(self):
        start = ["start", "-H", "127.0.0.1", "--port", self.port, "--default-bucket", "bucket"]
        return [sys.executable, "-m", "gcp_storage_emulator", *start, "--in-memory", "--quiet"]

    @property
    def settings(self):
        return {"endpoint_url": self.endpoint, "token": "anon", "project": "dummy"}

    def make_bucket(self):
        pass


class FileTransfer(Server):
    """An FTP server for its folder. It stands for the schemes that we know nothing about."""

    @property
    def command(self):
        login = ["-u", "dummy", "-P", "dummy", "--write"]
        return [sys.executable, "-m", "pyftpdlib", "-i", "127.0.0.1", "-p", self.port, *login]

    def _is_ready(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False
