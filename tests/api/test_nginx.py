"""The sample configuration, in a real nginx on loopback."""

import contextlib
import json
import ssl
import subprocess

import httpx
from websockets.sync.client import connect

from tests.support import services
from tests.support.files import ROOT
from tests.support.server import QUICK


@contextlib.contextmanager
def nginx(folder, upstream, change=("", "")):
    port = services.free_port()
    sample = (ROOT / "samples/nginx.conf").read_text().replace(*change)
    own = {"127.0.0.1:8000": f"127.0.0.1:{upstream}", "listen 8443": f"listen 127.0.0.1:{port}"}
    for theirs, ours in (own | dict.fromkeys(["/etc/mutoscope", "/var/log/nginx"], str(folder))).items():
        sample = sample.replace(theirs, ours)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    main = f"daemon off; master_process off; pid {folder}/pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {temporary}\n{sample}}}")
    command = [services.program("nginx"), "-e", folder / "errors", "-c", folder / "nginx.conf"]
    with services.Service(command, port, f"https://localhost:{port}") as proxy:
        yield proxy.url


def test_posts_uploads_events_links_and_streams_pass_through_nginx(live_server, tmp_path):
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=a -addext"
    files = ["-out", tmp_path / "certificate.pem", "-keyout", tmp_path / "key.pem"]
    command = [services.program("openssl"), *request.split(), "subjectAltName=DNS:localhost", *files]
    subprocess.run(command, check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=tmp_path / "certificate.pem")
    upstream = live_server.http.base_url.port

    def browser(url):
        headers = live_server.headers | {"origin": url}
        return httpx.Client(base_url=url, headers=headers, verify=trust, trust_env=False, timeout=60)

    with nginx(tmp_path, upstream, ("Host $http_host", "Host $host")) as url, browser(url) as http:
        assert http.post("/v1/videos", json=QUICK).status_code == 403

    with nginx(tmp_path, upstream) as url, browser(url) as http:
        junk = http.post("/v1/videos", data={"prompt": "a"}, files={"input_reference": bytes(3 * 2**20)})
        assert junk.status_code == 400 and junk.json()["error"]["param"] == "input_reference"

        long = http.post("/v1/videos", json={"prompt": "a", "seconds": 500}).raise_for_status().json()["id"]
        with http.stream("GET", f"/v1/videos/{long}/events") as events:
            first = next(line for line in events.iter_lines() if line.startswith("data:"))
        assert json.loads(first.removeprefix("data:"))["id"] == long
        assert http.post(f"/v1/videos/{long}/cancel").json()["status"] == "cancelled", "the event came as it ran"

        address = url.replace("https", "wss") + "/v1/realtime/video"
        with connect(address, ssl=trust, origin=url, additional_headers=live_server.headers, proxy=None) as socket:
            socket.send(json.dumps({"type": "session.start", "prompt": "a", "num_frames": 9}))
            messages = list(socket)
        assert any(isinstance(message, bytes) for message in messages)
        job = http.get("/v1/videos?limit=1").json()["data"][0]["id"]
        live_server.finished(job)

        link = http.get(f"/v1/videos/{job}").json()["url"]
        assert link.startswith(f"{url}/v1/")
        assert httpx.get(link, verify=trust, trust_env=False).content[4:8] == b"ftyp"
    assert "?" not in (tmp_path / "mutoscope.log").read_text()
