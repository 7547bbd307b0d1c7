"""Real Redis, PostgreSQL and S3 servers on loopback, for tests and benchmarks."""

import contextlib
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.files import ROOT
from tests.support.server import eventually


def absent(reason):
    """CI installs everything, so there nothing may be skipped."""
    (pytest.fail if os.environ.get("MUTOSCOPE_TEST_EVERYTHING") else pytest.skip)(f"{reason}; .ci/run installs it")


def program(*names):
    folders = [str(ROOT / ".services/bin"), os.environ["PATH"], *sorted(glob.glob("/usr/lib/postgresql/*/bin"))]
    found = filter(None, (shutil.which(name, path=os.pathsep.join(folders)) for name in names))
    return next(found, None) or absent(f"{names[0]} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Service:
    def __init__(self, command, port, url, ready=None, **options):
        self._command, self.port, self._ready, self._options, self.url = command, port, ready, options, url

    def start(self):
        self.process = subprocess.Popen(
            self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **self._options
        )
        eventually(self._up, 30)
        return self

    def _up(self):
        assert self.process.poll() is None, f"{self._command} has exited"
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1):
            return self._ready is None or subprocess.run(self._ready, capture_output=True).returncode == 0

    def stop(self, *_):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(30)

    __enter__, __exit__ = start, stop


def redis():
    port = free_port()
    command = [program("redis-server", "valkey-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    return Service(command, port, f"redis://127.0.0.1:{port}/0")


@contextlib.contextmanager
def postgres():
    tools, port = Path(program("initdb")).resolve().parent, free_port()
    with tempfile.TemporaryDirectory() as folder:
        user = {"user": "nobody", "cwd": folder} if os.geteuid() == 0 else {}  # it refuses to run as root
        if user:
            shutil.chown(folder, "nobody")
        create = [
            tools / "initdb",
            "-D",
            folder,
            "-U",
            "mutoscope",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-locale",
            "--no-sync",
        ]
        subprocess.run(create, check=True, capture_output=True, **user)
        where = ["-h", "127.0.0.1", "-p", str(port)]
        url, ready = (
            f"postgresql://mutoscope@127.0.0.1:{port}/postgres",
            [tools / "pg_isready", *where, "-U", "mutoscope"],
        )
        with Service([tools / "postgres", "-D", folder, "-k", folder, *where], port, url, ready, **user) as service:
            yield service


def s3(folder):
    """Its `env` gives a client keys and an endpoint, so that it looks for neither elsewhere."""
    rclone, port = program("rclone"), free_port()
    if b"--auth-key" not in subprocess.run([rclone, "serve", "s3", "--help"], capture_output=True).stdout:
        absent("rclone is older than 1.65, and serves no S3")
    (folder / "bucket").mkdir(parents=True)
    command = [rclone, "serve", "s3", folder, "--addr", f"127.0.0.1:{port}", "--auth-key", "test,test-secret"]
    service = Service([*command, "--config", ""], port, "s3://bucket/videos")
    service.env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    return service
