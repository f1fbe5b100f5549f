"""A failed download states its cause. The hub is a server on the loopback interface."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

from carq_cli.checkpoints.detectors import fetch_detector_directory
from carq_cli.checkpoints.hub import PretrainedModel, describe_download_error
from carq_cli.errors import CarqError

DOWNLOADS = pytest.mark.parametrize(
    "download", [lambda name: PretrainedModel(name).fetch_directory(), fetch_detector_directory]
)


class ForbiddenHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    do_HEAD = do_GET


@pytest.fixture(autouse=True)
def hub_server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), ForbiddenHandler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield
        server.shutdown()


@DOWNLOADS
def test_an_http_error_is_reported_with_its_status(download):
    with pytest.raises(CarqError, match=r"owner/name.*403 Forbidden.*127\.0\.0\.1"):
        download("owner/name")


@DOWNLOADS
def test_offline_mode_is_reported(download, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CarqError, match="HF_HUB_OFFLINE"):
        download("owner/name")


def test_the_root_cause_is_reported_on_one_line_without_a_url_signature():
    error = RuntimeError("check your connection")
    error.__cause__ = OSError("timeout for 'https://cdn.example/file?Signature=1'\nmore")
    assert describe_download_error(error) == "OSError: timeout for 'https://cdn.example/file'"
